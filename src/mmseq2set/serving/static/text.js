// Renders a text with the words that support a label, or sentence by sentence.
import { createButton, createElement, createHint, createRow, createSection } from "./dom.js";
import { formatPercentage } from "./format.js";
import { createChips, getLabelStyle, sortLabels } from "./labels.js";

const MIN_CHANGE = 0.02; // a word that raises a label's probability less is not highlighted
const MIN_RELATIVE_CHANGE = 0.2; // the same, as a fraction of the largest change

function getSupportingWords(prediction, label, minChange) {
  const words = prediction.explanations?.[label]?.words ?? [];
  const threshold = words.reduce((maximum, word) => Math.max(maximum, -MIN_RELATIVE_CHANGE * word.change), minChange);
  return words.filter((word) => -word.change >= threshold);
}

function describeWordEffect(word, label, probability) {
  const probabilities = `${formatPercentage(probability)} to ${formatPercentage(Math.max(0, probability + word.change))}`;
  return `Without “\u2068${word.word}\u2069”, ${label} goes from ${probabilities}.`;
}

/** Return `text` as nodes, with each word marked by how much the probability of `label` falls without it. */
export function highlightWords(text, prediction, label, minChange = MIN_CHANGE) {
  const words = getSupportingWords(prediction, label, minChange);
  const codePoints = [...text]; // the offsets count code points
  const maxEffect = words.reduce((maximum, word) => Math.max(maximum, -word.change), 0.2);
  let offset = 0;
  const nodes = words.flatMap((word) => {
    const precedingText = codePoints.slice(offset, word.start).join("");
    offset = word.end;
    const style = { ...getLabelStyle(label), "--strength": formatPercentage(0.1 - (0.4 * word.change) / maxEffect) };
    const title = describeWordEffect(word, label, prediction.probabilities[label]);
    return [precedingText, createElement("mark", { style, title }, word.word)];
  });
  return [...nodes, codePoints.slice(offset).join("")];
}

export function createExplanation(text, prediction) {
  const labels = sortLabels(prediction, Object.keys(prediction.explanations ?? {}));
  const content = createElement("div");
  const tabs = labels.map((label) => createButton(label, () => selectLabel(label), { style: getLabelStyle(label) }));

  function selectLabel(label) {
    for (const tab of tabs) tab.ariaPressed = tab.textContent === label;
    const [topWord] = getSupportingWords(prediction, label, MIN_CHANGE).toSorted((first, second) => first.change - second.change);
    const summary = topWord ? describeWordEffect(topWord, label, prediction.probabilities[label]) : "No single word decides it.";
    const words = createElement("p", { className: "words", dir: "auto" }, highlightWords(text, prediction, label));
    content.replaceChildren(words, label ? createHint(summary) : "");
  }

  selectLabel(labels[0]);
  const heading = labels.length ? "The words that mattered" : "The words";
  return createSection(prediction.transcript ? `${heading}, as transcribed` : heading, createRow(tabs), content);
}

export function createSentences(text, sentences) {
  const codePoints = [...text];
  const items = sentences.map((sentence) => {
    const content = createElement("p", { dir: "auto" }, codePoints.slice(sentence.start, sentence.end).join(""));
    return createElement("li", { className: "sentence" }, content, createRow(createChips(sentence)));
  });
  return createSection("Sentence by sentence", createElement("ol", { className: "list" }, items));
}
