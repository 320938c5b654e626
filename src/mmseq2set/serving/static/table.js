// The options of an uploaded table, and a preview of the texts that they select.
import { createElement, createHint } from "./dom.js";
import { createError } from "./messages.js";
import { getOptionEntries, postForm } from "./request.js";

const container = document.querySelector("#table-options");
const preview = container.querySelector("#table-preview");
const columnSelect = container.querySelector("[name=text_column]");
const sheetSelect = container.querySelector("[name=sheet]");

/** `ready` resolves when the controls describe the current table. */
export class TableOptions {
  ready = Promise.resolve();
  abortController = new AbortController();
  columns = [];

  constructor() {
    container.onchange = ({ target }) => (target === columnSelect ? this.showTexts() : this.refresh());
  }

  /** Reset the controls for `file`, or hide them if it is undefined. */
  setFile(file) {
    this.file = file;
    container.hidden = !file;
    for (const control of container.querySelectorAll("[name]")) control.value = "";
    setChoices(sheetSelect, []);
    container.querySelector("details").open = false;
    this.refresh();
  }

  refresh() {
    this.abortController.abort();
    this.abortController = new AbortController();
    setChoices(columnSelect, []);
    preview.replaceChildren(createHint("Reading the table…"));
    if (this.file) this.ready = this.loadPreview(this.abortController.signal);
  }

  async loadPreview(signal) {
    try {
      const query = new URLSearchParams(getOptionEntries(container));
      const table = await (await postForm(`page/table?${query}`, [["files", this.file]], signal)).json();
      const sheetChoices = table.sheets.map((name) => [name, name]);
      setChoices(sheetSelect, sheetChoices.length > 1 ? [["", "Detect"], ...sheetChoices] : [], sheetSelect.value);
      if (table.error) throw new Error(table.error);
      this.columns = table.columns;
      // The default may be several columns, or none.
      const names = table.textColumn === null ? [] : new Set([...table.columns.map(({ name }) => name), table.textColumn]);
      setChoices(columnSelect, [...names].map((name) => [name, name || "(none)"]), table.textColumn);
      this.showTexts();
    } catch (error) {
      if (!signal.aborted) preview.replaceChildren(createError(error.message));
    }
  }

  showTexts() {
    const cells = this.columns.find(({ name }) => name === columnSelect.value)?.cells ?? [];
    preview.replaceChildren(...cells.map((cell) => createElement("p", { className: "cell", dir: "auto" }, cell || "(empty)")));
  }
}

/** Set the [value, text] pairs of `select`, and hide it if there are none. */
function setChoices(select, choices, selectedValue) {
  select.replaceChildren(...choices.map(([value, text]) => new Option(text, value, false, value === selectedValue)));
  select.closest("label").hidden = !choices.length;
}
