// Builds the form for the model, and requests predictions for it.
import { createButton, createElement, createHint, createRow } from "./dom.js";
import { ContextField, FilesField, ImageField, TextField } from "./fields.js";
import { createError } from "./messages.js";
import { getFileKind, isRecording, model } from "./model.js";
import { Progress } from "./progress.js";
import { getOptionEntries, postForm, readJsonLines } from "./request.js";
import { renderResult } from "./result.js";
import { TableOptions } from "./table.js";

const FIELD_CLASSES = { text: TextField, context: ContextField, image: ImageField };
const EXAMPLE_TEXTS = [
  "Thank you so much, that was hilarious!",
  "Three weeks and nobody called me back. I am furious.",
  "Lo siento mucho, fue mi culpa.",
];
const EXAMPLE_CALL_FILES = ["call.ogg", "call.vtt"].filter((name) => getFileKind({ name }));

const form = document.querySelector("form");
const panel = document.querySelector("#prediction");
const recordingOptions = document.querySelector("#recording-options");
const wordsOnlyCheckbox = document.querySelector("#words-only input");
const sourceChoice = document.querySelector("#source");
const tableOptions = new TableOptions();
const filesField = new FilesField(handleFilesChange);
// The fields of one typed row.
const rowFields = Object.fromEntries(
  model.modalities
    .filter(({ kind }) => kind in FIELD_CLASSES)
    .map(({ name, kind }) => [name, new FIELD_CLASSES[kind](name, handleRowChange)]),
);
let abortController = new AbortController();
let predictedSource; // that of the displayed or running prediction

function getRowEntries() {
  return Object.entries(rowFields).flatMap(([name, field]) => field.getValues().map((value) => [name, value]));
}

function hasOneRecording() {
  return filesField.files.length === 1 && isRecording(filesField.files[0]);
}

/** Return "row", "files" or "both". Where both are filled in, the one that changed last is the default. */
function getSource() {
  if (!filesField.files.length) return "row";
  return getRowEntries().length ? sourceChoice.querySelector(":checked").value : "files";
}

function setSource(source) {
  sourceChoice.querySelector(`[value=${source}]`).checked = true;
}

/** A prediction of files may have taken minutes, and does not depend on the typed row, so typing does not discard it. */
function handleRowChange() {
  if (sourceChoice.querySelector(":checked").value !== "both") setSource("row");
  if (predictedSource === "files") updateForm();
  else clearPrediction();
}

function handleOptionChange() {
  if (getSource() !== "both") setSource("files");
  clearPrediction();
}

function handleFilesChange() {
  wordsOnlyCheckbox.checked = false;
  tableOptions.setFile(filesField.files.find((file) => getFileKind(file) === "table"));
  setSource("files");
  clearPrediction();
}

/** Remove the prediction and cancel any request, since a prediction applies only to the inputs that it was made from. */
function clearPrediction() {
  abortController.abort();
  abortController = new AbortController();
  predictedSource = undefined;
  panel.replaceChildren(createHint("The prediction will appear here."));
  updateForm();
}

/** Show the controls that apply to the current inputs, and dim the fields that will not be predicted. */
function updateForm() {
  const source = getSource();
  sourceChoice.hidden = !(filesField.files.length && getRowEntries().length);
  sourceChoice.querySelector("[value=both]").closest("label").hidden = !hasOneRecording();
  for (const { element } of Object.values(rowFields)) element.classList.toggle("unused", !sourceChoice.hidden && source === "files");
  filesField.element.classList.toggle("unused", !sourceChoice.hidden && source === "row");
  const hasTranscript = filesField.files.some((file) => getFileKind(file) === "transcript");
  recordingOptions.hidden = !(model.supportsTimelines && source !== "row" && (hasTranscript || filesField.files.some(isRecording)));
  document.querySelector("#transcript-encoding").hidden = !hasTranscript;
  const isPair = hasTranscript && filesField.files.length === 2 && filesField.files.some(isRecording);
  wordsOnlyCheckbox.parentElement.hidden = !isPair || source === "row";
}

/** Return the [name, value] pairs to post. Throw an error if there are none, or the files exceed the limits. */
function getFormEntries() {
  const source = getSource();
  const isPartOfRow = source === "both" || (hasOneRecording() && !getFileKind(filesField.files[0]));
  const omitsRecording = wordsOnlyCheckbox.checked && !wordsOnlyCheckbox.parentElement.hidden; // it is still played
  const files = filesField.files.filter((file) => !(omitsRecording && isRecording(file)));
  const fileEntries = files.map((file) => [isPartOfRow ? "recording" : "files", file]);
  const entries = [...(source === "files" ? [] : getRowEntries()), ...(source === "row" ? [] : fileEntries)];
  if (!entries.length) throw new Error("Type, upload or record something first.");
  const byteCount = entries.reduce((sum, [, value]) => sum + (value.size ?? 0), 0);
  if (byteCount > model.maxUploadBytes || entries.length > model.maxFileCount) {
    const limits = `${model.maxFileCount} files and ${model.maxUploadBytes / 2 ** 30} GB`;
    throw new Error(`The page takes at most ${limits}. Use \`mmseq2set predict\` for more.`);
  }
  return entries;
}

/** On a narrow screen, the panel is below the form. */
function revealPanel() {
  const { top } = panel.getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) panel.scrollIntoView();
}

async function requestResult(progress, signal) {
  await tableOptions.ready;
  const optionGroups = getSource() === "row" ? [] : [...form.querySelectorAll(".options")];
  const query = new URLSearchParams(optionGroups.flatMap(getOptionEntries));
  const response = await postForm(`page/predict?${query}`, getFormEntries(), signal);
  let result;
  for await (const message of readJsonLines(response)) {
    if (message.error) throw new Error(message.error);
    if (message.progress) progress.update(message.progress);
    result = message.result;
  }
  if (!result) throw new Error("The response was incomplete. See the terminal in which `mmseq2set app` runs.");
  return renderResult(result, filesField, signal);
}

async function requestPrediction() {
  clearPrediction();
  predictedSource = getSource();
  const { signal } = abortController;
  const progress = new Progress(clearPrediction);
  panel.replaceChildren(progress.element);
  revealPanel();
  const nodes = await requestResult(progress, signal).catch((error) => (signal.aborted ? [] : [createError(error.message)]));
  if (signal.aborted) return;
  panel.replaceChildren(...nodes);
  revealPanel();
}

function runExample(field, value) {
  for (const otherField of [...Object.values(rowFields), filesField]) otherField.setValue();
  form.reset();
  field.setValue(value);
  wordsOnlyCheckbox.checked = true; // the example call's synthetic voices express no emotion
  requestPrediction();
}

async function runExampleFiles(...names) {
  const blobs = await Promise.all(names.map(async (name) => (await fetch(name)).blob()));
  runExample(filesField, blobs.map((blob, index) => new File([blob], names[index], { type: blob.type })));
}

const exampleButtons = [
  ...(rowFields.text ? EXAMPLE_TEXTS.map((text) => createButton(text, () => runExample(rowFields.text, text))) : []),
  ...(rowFields.text ? [createButton("A spreadsheet of generated reviews", () => runExampleFiles("reviews.csv"))] : []),
  ...(model.supportsTimelines ? [createButton("A support call in synthetic voices", () => runExampleFiles(...EXAMPLE_CALL_FILES))] : []),
];
if (exampleButtons.length) {
  document.querySelector("#examples").append(createElement("h2", {}, "Or try an example"), createRow(exampleButtons));
}
const modelSummary = `${model.labels.length} labels from ${model.modalities.map(({ name }) => name).join(", ")}`;
document.querySelector("#model").append("Model: ", createElement("b", {}, model.name), ` · ${modelSummary}`);
document.querySelector("#fields").append(...[...Object.values(rowFields), filesField].map((field) => field.element));
if (rowFields.image) sourceChoice.querySelector("[value=row] + span").textContent = rowFields.text ? "The text and images" : "The images";
for (const group of form.querySelectorAll(".options")) group.oninput = handleOptionChange;
sourceChoice.oninput = clearPrediction;
wordsOnlyCheckbox.oninput = clearPrediction;
form.onsubmit = (event) => {
  event.preventDefault();
  requestPrediction();
};
form.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) requestPrediction();
};
addEventListener("pagehide", clearPrediction);
clearPrediction();
