// Shows the report of `mmseq2set summarize` for a result, with controls for its grouping, and downloads it.
import { createControl, createElement, createHint, createSelect } from "./dom.js";
import { createDownloads } from "./downloads.js";
import { createError } from "./messages.js";
import { getOptionEntries, sendRequest } from "./request.js";

const PERIODS = ["month", "week", "day", "quarter", "year"];
const DATE_ORDERS = [["", "Choose…"], ["dmy", "Day first"], ["mdy", "Month first"], ["ymd", "Year first"]];
const AMBIGUOUS_DATE_STATUS = 409;

export class Summary {
  controls = createElement("div", { className: "controls" });
  content = createElement("div", {}, createHint("Summarizing…"));
  element = createElement("div", { className: "summary", role: "group", ariaLabel: "Summary" }, this.controls, this.content);
  abortController = new AbortController();

  constructor(result, signal) {
    this.result = result;
    this.signal = signal;
    this.downloads = createDownloads("Download the summary", [".html", ".xlsx", ".csv"], result.baseName, (suffix) => this.getUrl(suffix));
  }

  getUrl(suffix) {
    const { url, fileName, textColumn } = this.result;
    const query = new URLSearchParams(getOptionEntries(this.controls));
    if (fileName) query.set("title", `Summary of ${fileName}`);
    if (textColumn) query.set("text_column", textColumn);
    return `${url}/summary${suffix}?${query}`;
  }

  /** Create the controls from the result's columns, and show the first summary. */
  async loadColumns() {
    const columns = await sendRequest(`${this.result.url}/columns`, { signal: this.signal })
      .then((response) => response.json())
      .catch(() => []); // the summary reports the same error
    const groups = columns.filter(({ hasDates }) => !hasDates).map(({ name }) => [name, name]);
    const periods = columns
      .filter(({ hasDates }) => hasDates)
      .flatMap(({ name }) => PERIODS.map((period) => [`${name}:${period}`, `${name}, by ${period}`]));
    const createChoice = (label, name, choices, hidden) =>
      Object.assign(createControl(label, createSelect(choices, () => this.refresh(), { name })), { hidden });
    const defaultGroup = ["", this.result.hasTimeline ? "Default" : "Nothing"];
    this.dateOrderControl = createChoice("Date order", "date_order", DATE_ORDERS, true);
    this.controls.append(
      createChoice("Group by", "group", this.result.hasTimeline ? [defaultGroup, ...groups] : [...groups, defaultGroup], !groups.length),
      createChoice("Over time", "period", [...periods, ["", "No"]], !periods.length),
      this.dateOrderControl,
    );
    await this.refresh();
  }

  async refresh() {
    this.abortController.abort();
    this.abortController = new AbortController();
    const signal = AbortSignal.any([this.signal, this.abortController.signal]);
    const url = this.getUrl(".html");
    this.content.classList.add("unused");
    let nodes;
    try {
      await sendRequest(url, { signal }); // a frame would display an error as JSON
      const link = createElement("a", { href: url, target: "_blank" }, "Open the summary in a new tab");
      nodes = [createElement("iframe", { title: "Summary", sandbox: "", src: url }), link];
    } catch (error) {
      if (error.status === AMBIGUOUS_DATE_STATUS) this.dateOrderControl.hidden = false;
      nodes = [createError(error.message)];
    }
    if (signal.aborted) return;
    this.content.classList.remove("unused");
    this.content.replaceChildren(...nodes);
  }
}
