// The form fields. Each has an `element`, `getValues()` and `setValue(value)`, and calls `onChange` after a change.
import { createButton, createElement, createHint, createRow } from "./dom.js";
import { formatName } from "./format.js";
import { isRecording, model } from "./model.js";
import { Player } from "./player.js";

const CONTEXT_PLACEHOLDERS = { speaker: "Who says it", own_context: "The same speaker's neighbouring texts, one a line" };
const MAX_LISTED_FILES = 3;

export class TextField {
  constructor(name, onChange, { rows = 3, placeholder = "Type or paste a text" } = {}) {
    this.input = createElement("textarea", { rows, placeholder, dir: "auto", oninput: onChange });
    const label = createElement("span", { className: "name" }, formatName(name));
    this.element = createElement("label", {}, label, this.input);
  }

  getValues() {
    return this.input.value.trim() ? [this.input.value] : [];
  }

  setValue(text = "") {
    this.input.value = text;
  }
}

export class ContextField extends TextField {
  constructor(name, onChange) {
    super(name, onChange, { rows: 2, placeholder: CONTEXT_PLACEHOLDERS[name] ?? "The neighbouring texts, one a line" });
  }

  getValues() {
    return this.input.value.split("\n").filter((line) => line.trim());
  }
}

class FileField {
  files = [];

  constructor(name, onChange, { label, accept }) {
    this.onChange = onChange;
    const input = createElement("input", { type: "file", name, accept, multiple: true, hidden: true });
    input.onchange = () => {
      if (input.files.length) this.setValue([...input.files]);
      input.value = ""; // allows selecting the same file again
    };
    this.removeButton = createButton("Remove", () => this.setValue(), { hidden: true });
    const buttons = createRow(createButton("Choose files", () => input.click()), this.removeButton);
    this.preview = createElement("div", { hidden: true });
    const dropZone = createElement("div", { className: "drop-zone" }, input, this.preview, buttons);
    dropZone.ondragover = (event) => event.preventDefault();
    dropZone.ondrop = (event) => {
      event.preventDefault();
      if (event.dataTransfer.files.length) this.setValue([...event.dataTransfer.files]);
    };
    const heading = createElement("span", { className: "name" }, label);
    this.element = createElement("div", { role: "group", ariaLabel: label }, heading, dropZone);
  }

  getValues() {
    return this.files;
  }

  setValue(files = []) {
    this.files = files;
    this.preview.replaceChildren(...this.createPreview());
    this.preview.hidden = !files.length;
    this.removeButton.hidden = !files.length;
    this.onChange();
  }
}

/** The images of one row. */
export class ImageField extends FileField {
  objectUrls = [];

  constructor(name, onChange) {
    super(name, onChange, { label: formatName(name), accept: "image/*,.heic,.heif" });
  }

  createPreview() {
    for (const url of this.objectUrls) URL.revokeObjectURL(url);
    this.objectUrls = this.files.map((file) => URL.createObjectURL(file));
    const images = this.files.map(({ name }, index) => createElement("img", { src: this.objectUrls[index], alt: name, title: name }));
    return [createRow(images)];
  }
}

/** Tables, recordings and transcripts. It is one field, so that a new choice always replaces the previous one. */
export class FilesField extends FileField {
  playerContainer = createElement("div");

  constructor(onChange) {
    const kinds = Object.values(model.fileKinds);
    const readsRecordings = kinds.includes("audio") || kinds.includes("video");
    const descriptions = ["Spreadsheet", readsRecordings && "recordings", kinds.includes("transcript") && "transcripts"];
    super("files", onChange, {
      label: new Intl.ListFormat("en-GB", { type: "disjunction" }).format(descriptions.filter(Boolean)),
      accept: [...Object.keys(model.fileKinds), ...(readsRecordings ? ["audio/*", "video/*"] : [])].join(","),
    });
    const usesCamera = model.modalities.some(({ kind }) => kind === "video");
    this.recordButton = createButton("Record", () => this.toggleRecorder(usesCamera), { hidden: !readsRecordings });
    this.removeButton.before(this.recordButton);
  }

  setValue(files) {
    this.releaseRecorder();
    super.setValue(files);
  }

  createPreview() {
    const recordings = this.files.filter(isRecording);
    this.selectRecording(recordings.length === 1 ? recordings[0] : undefined);
    const names = this.files.slice(0, MAX_LISTED_FILES).map(({ name }) => name);
    const omittedCount = this.files.length - names.length;
    return [createHint(names.join(", ") + (omittedCount ? ` and ${omittedCount} more` : "")), this.playerContainer];
  }

  /** Load `file` into the field's one player and return that, or remove the player if `file` is undefined. */
  selectRecording(file) {
    if (this.player?.file === file) return this.player;
    this.player?.close();
    this.player = file && new Player(file);
    this.playerContainer.replaceChildren(...(file ? [this.player.element] : []));
    return this.player;
  }

  async toggleRecorder(usesCamera) {
    if (this.recorder) return this.recorder.stop();
    this.setValue();
    const { files } = this;
    try {
      const stream = await navigator.mediaDevices.getUserMedia({ audio: true, video: usesCamera });
      const chunks = [];
      this.releaseRecorder();
      this.recorder = new MediaRecorder(stream);
      if (this.files !== files) return this.releaseRecorder(); // a file was chosen during the permission prompt
      this.recorder.ondataavailable = (event) => chunks.push(event.data);
      this.recorder.onstop = () => this.setValue([new File(chunks, "Your recording", { type: chunks[0]?.type })]);
      this.recorder.start();
      this.recordButton.textContent = "Stop recording";
    } catch (error) {
      this.preview.replaceChildren(createHint(`The browser cannot record: ${error.message}`));
      this.preview.hidden = false;
    }
  }

  /** Release the microphone and camera, and discard an unfinished recording. */
  releaseRecorder() {
    if (!this.recorder) return;
    this.recorder.onstop = null;
    for (const track of this.recorder.stream.getTracks()) track.stop();
    this.recorder = null;
    this.recordButton.textContent = "Record";
  }
}
