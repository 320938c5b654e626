// Renders one prediction of the pipeline.
import { createElement, createHint, createRow, createSection } from "./dom.js";
import { formatPercentage, formatSpeaker, formatTime } from "./format.js";
import { createBars, createChips, createHeadline } from "./labels.js";
import { createNote } from "./messages.js";
import { createExplanation, createSentences } from "./text.js";
import { Timeline } from "./timeline.js";

function createSpeakers(speakers) {
  const lines = speakers.map((speaker) => {
    const name = createElement("bdi", { className: "speaker" }, formatSpeaker(speaker.speaker));
    return createRow(name, createHint(`speaks for ${formatTime(speaker.seconds)}`), speaker.labels.length && createChips(speaker));
  });
  return createSection("Speakers", createElement("div", { className: "speakers" }, lines));
}

/**
 * Return the nodes that display `prediction`. `text` is its input text. A timeline controls `player`, spans `duration`
 * seconds, and stays attached until `signal` aborts.
 */
export function renderPrediction(prediction, { text, player, duration, signal }) {
  const notes = (prediction.notes ?? []).map(createNote);
  if (!prediction.modalities.length) return notes;
  if (prediction.timeline?.length) {
    return [
      createElement("h2", { className: "title" }, "The recording as a whole"),
      createHeadline(prediction, () => "No label: none lasts long enough."),
      ...notes,
      new Timeline(prediction.timeline, duration, player, signal).element,
      ...(prediction.speakers?.length ? [createSpeakers(prediction.speakers)] : []),
    ];
  }
  const describeAbsence = ([label]) =>
    `No label: none is probable enough. The closest is ${label}, at ${formatPercentage(prediction.probabilities[label])}.`;
  const nodes = [createHeadline(prediction, describeAbsence), ...notes];
  const words = prediction.transcript || text;
  if (words && prediction.sentences?.length) nodes.push(createSentences(words, prediction.sentences));
  if (words && (prediction.explanations || !prediction.sentences?.length)) nodes.push(createExplanation(words, prediction));
  if (prediction.words) {
    const wordsSection = createSection("The words alone suggest", createRow(createChips(prediction.words)));
    const voiceSection = createSection("The voice alone suggests", createRow(createChips(prediction.voice)));
    nodes.push(createElement("div", { className: "columns" }, wordsSection, voiceSection));
  }
  return [...nodes, createSection("Probabilities", createBars(prediction))];
}
