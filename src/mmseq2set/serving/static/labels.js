// Renders labels: their colours, chips, families and probabilities.
import { createElement, createHint, createRow } from "./dom.js";
import { formatName, formatPercentage } from "./format.js";
import { model } from "./model.js";

export const NEUTRAL_LABEL = "neutral";
const MIN_BAR_COUNT = 5;
const MIN_FAMILY_BAR_COUNT = 3;
// Conventional hues of some emotions. Any other label prefers a hue that follows from its index.
const PREFERRED_HUES = {
  anger: 25, angry: 25, annoyance: 55, disapproval: 55, disgust: 115, fear: 295, nervousness: 325, sadness: 265, sad: 265,
  disappointment: 265, remorse: 235, joy: 85, happy: 85, amusement: 85, gratitude: 145, relief: 175, surprise: 205, love: 355,
  curiosity: 205, caring: 355, admiration: 175, optimism: 115,
};
const SENTIMENT_HUES = { positive: 145, negative: 25 };
const GOLDEN_ANGLE = 137.5;
const HUE_COUNT = 12;
const SHADES = [[0.66, 0.17], [0.5, 0.14], [0.8, 0.13], [0.62, 0.07], [0.38, 0.09], [0.86, 0.05]]; // lightness and chroma
const SHADE_COST = 50; // in degrees of hue
const PALETTE = SHADES.flatMap(([lightness, chroma], shadeIndex) =>
  Array.from({ length: HUE_COUNT }, (_, index) => ({ hue: 25 + (360 * index) / HUE_COUNT, lightness, chroma, shadeIndex })),
);
const GREY = { hue: 0, lightness: 0.72, chroma: 0 };
const coloursByLabel = new Map();

/** Start a new assignment of colours, so that the few labels of one result get the most distinct ones. */
export function resetColours() {
  coloursByLabel.clear();
}

/** Return the unused colour that is closest to the label's preferred hue. Colours repeat only when all are in use. */
function selectColour(label) {
  const hues = { ...PREFERRED_HUES, ...SENTIMENT_HUES };
  const preferredHue = Object.hasOwn(hues, label) ? hues[label] : model.labels.indexOf(label) * GOLDEN_ANGLE;
  // The first shade is reserved for emotions, if the model has any, so that anger is red whatever was displayed before it.
  const isEmotion = (name) => Object.hasOwn(PREFERRED_HUES, name);
  const firstShadeIndex = !isEmotion(label) && model.labels.some(isEmotion) ? 1 : 0;
  const usedColours = new Set(coloursByLabel.values());
  const getCost = (colour) => {
    const hueDistance = 180 - Math.abs((Math.abs(colour.hue - preferredHue) % 360) - 180);
    return hueDistance + SHADE_COST * colour.shadeIndex + (usedColours.has(colour) ? 1000 : 0);
  };
  return PALETTE.slice(firstShadeIndex * HUE_COUNT).reduce((best, colour) => (getCost(colour) < getCost(best) ? colour : best));
}

export function getLabelStyle(label) {
  if (!coloursByLabel.has(label)) coloursByLabel.set(label, label && label !== NEUTRAL_LABEL ? selectColour(label) : GREY);
  const { hue, lightness, chroma } = coloursByLabel.get(label);
  return { "--hue": hue, "--lightness": lightness, "--chroma": chroma };
}

function sortByProbability({ probabilities = {} }, labels) {
  return labels.toSorted((first, second) => probabilities[second] - probabilities[first]);
}

/** Return [family, labels] pairs for `labels`, each by descending probability. A model without families has the one family "". */
function groupByFamily(prediction, labels) {
  const families = Object.entries(model.families);
  const getFamily = (label) => families.find(([, members]) => members.includes(label))?.[0] ?? (families.length ? "other" : "");
  const labelsByFamily = Map.groupBy(sortByProbability(prediction, labels), getFamily);
  const names = new Set([...families.map(([name]) => name), ...labelsByFamily.keys()]);
  return [...names].filter((name) => labelsByFamily.has(name)).map((name) => [name, labelsByFamily.get(name)]);
}

/** Return `labels` by family, and within a family by descending probability. */
export function sortLabels(prediction, labels = prediction.labels) {
  return groupByFamily(prediction, labels).flatMap(([, members]) => members);
}

function createChip(label) {
  return createElement("span", { className: "chip", dir: "auto", style: getLabelStyle(label) }, label || "no label");
}

export function createChips(prediction) {
  return prediction.labels.length ? sortLabels(prediction).map(createChip) : [createChip("")];
}

/** Return the predicted labels with a line for each family. `describeAbsence(labels)` explains a line that has none. */
export function createHeadline(prediction, describeAbsence) {
  const lines = groupByFamily(prediction, Object.keys(prediction.probabilities)).map(([family, labels]) => {
    const chips = labels.filter((label) => prediction.labels.includes(label)).map(createChip);
    const heading = family && createElement("h2", {}, formatName(family));
    const content = createRow(chips.length ? chips : createHint(describeAbsence(labels)));
    return createElement("div", { className: "family", role: "group", ariaLabel: family || "labels" }, heading, content);
  });
  return createElement("div", { className: "headline" }, lines);
}

function createBar(prediction, label) {
  const width = formatPercentage(prediction.probabilities[label]);
  const isSelected = prediction.labels.includes(label);
  const track = createElement("div", { className: "track" }, createElement("div", { style: { width } }));
  const properties = { className: isSelected ? "bar selected" : "bar", style: getLabelStyle(isSelected ? label : "") };
  return createElement("div", properties, createElement("bdi", {}, label), track, createElement("span", {}, width));
}

/** Return bars for the predicted and the most probable labels of each family. */
export function createBars(prediction) {
  const groups = groupByFamily(prediction, Object.keys(prediction.probabilities)).map(([family, labels]) => {
    const minCount = family ? MIN_FAMILY_BAR_COUNT : MIN_BAR_COUNT;
    const shownLabels = labels.filter((label, index) => index < minCount || prediction.labels.includes(label));
    return createElement("div", { className: "bar-group" }, shownLabels.map((label) => createBar(prediction, label)));
  });
  return createElement("div", { className: "bars" }, groups);
}
