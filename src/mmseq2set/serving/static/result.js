// Renders a result that the server has stored: its downloads, its summary, and its one prediction or list of rows.
import { createButton, createElement, createHint, createRow, createSection } from "./dom.js";
import { createDownloads } from "./downloads.js";
import { formatCount } from "./format.js";
import { createChips, resetColours } from "./labels.js";
import { createError, createNote } from "./messages.js";
import { isRecording } from "./model.js";
import { renderPrediction } from "./prediction.js";
import { sendRequest } from "./request.js";
import { Summary } from "./summary.js";

const MAX_TITLE_CHARACTERS = 200;

/** Return the nodes of one row's prediction, and load its recording into the player of `filesField`. */
async function renderRow(result, rowIndex, filesField, signal) {
  const prediction = await (await sendRequest(`${result.url}/rows/${rowIndex}`, { signal })).json();
  const row = result.rows[rowIndex];
  const file = filesField.files.find((candidate) => candidate.name === row.recording && isRecording(candidate));
  // A transcript's recording is not uploaded if it is only for playback.
  const playbackOnlyPlayer = result.rowCount === 1 ? filesField.player : undefined;
  const player = file ? filesField.selectRecording(file) : playbackOnlyPlayer;
  const duration = [result.durations[row.recording], player?.media.duration].find(Number.isFinite);
  return renderPrediction(prediction, { text: row.text, player, duration, signal });
}

/** Return a list of the result's first rows. A click on one shows its prediction. */
function createRowList(result, filesField, signal) {
  const details = createElement("div", { className: "row-details" });
  let abortController = new AbortController();

  async function toggleRow(button, rowIndex) {
    abortController.abort();
    abortController = new AbortController();
    const rowSignal = AbortSignal.any([signal, abortController.signal]);
    const wasExpanded = button.ariaExpanded === "true";
    for (const otherButton of buttons) otherButton.ariaExpanded = false;
    details.remove();
    filesField.player?.media.pause();
    if (wasExpanded) return;
    button.ariaExpanded = true;
    const nodes = await renderRow(result, rowIndex, filesField, rowSignal).catch((error) => [createError(error.message)]);
    if (rowSignal.aborted) return;
    details.replaceChildren(...nodes);
    button.after(details);
    button.scrollIntoView({ block: "nearest" });
  }

  const buttons = result.rows.map((row, rowIndex) => {
    const title = row.text ?? row.recording ?? (result.hasTable ? `Row ${row.id}` : row.id);
    const shortTitle = title.length > MAX_TITLE_CHARACTERS ? `${title.slice(0, MAX_TITLE_CHARACTERS).toWellFormed()}…` : title;
    const content = [createElement("bdi", {}, shortTitle), createRow(createChips(row), row.notes.map(createHint))];
    const button = createButton(content, () => toggleRow(button, rowIndex), { className: "result-row", ariaExpanded: false });
    return button;
  });
  const heading = buttons.length < result.rowCount ? `The first ${buttons.length} rows` : result.hasTable ? "Rows" : "Files";
  return createSection(`${heading}: click one for its details`, buttons);
}

/** Return the nodes that display the result that `description` describes. The server deletes it when `signal` aborts. */
export async function renderResult(description, filesField, signal) {
  const fileName = description.fileNames.length === 1 ? description.fileNames[0] : undefined;
  const result = { ...description, fileName, baseName: fileName?.replace(/\.[^.]*$/, ""), url: `page/results/${description.id}` };
  signal.addEventListener("abort", () => fetch(result.url, { method: "DELETE", keepalive: true }).catch(() => {}));
  resetColours();
  const notes = result.notes.length ? [createNote(result.notes.join("\n"))] : [];
  const isSingle = result.rowCount === 1;
  const suffixes = [".xlsx", ".csv", ".jsonl", ...(isSingle && result.hasTimeline ? [".vtt"] : [])];
  const downloads = createDownloads("Download the predictions", suffixes, result.baseName, (suffix) => `${result.url}/predictions${suffix}`);
  if (isSingle) {
    const summaryDownloads = result.hasTimeline ? [new Summary(result, signal).downloads] : [];
    return [...(await renderRow(result, 0, filesField, signal)), ...notes, createElement("div", { className: "columns" }, downloads, summaryDownloads)];
  }
  const summary = new Summary(result, signal);
  summary.loadColumns();
  const title = createElement("h2", { className: "title" }, `Predicted ${formatCount(result.rowCount, result.hasTable ? "row" : "file")}`);
  return [
    title,
    ...notes,
    createElement("div", { className: "columns" }, downloads, summary.downloads),
    summary.element,
    createRowList(result, filesField, signal),
  ];
}
