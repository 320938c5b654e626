// Displays the server's errors and notes. They name the command line's options, which the page has as labelled controls.
import { createElement } from "./dom.js";

const OPTION_PATTERN = /--([a-z][a-z-]*)(?: (?:NAME|N)\b)?|`?\b(split_channels|text_column|header_rows)\b`?/g;
const EQUIVALENT_PHRASES = [
  ["Pass --header or --no-header", "Set --header-rows to 1 or 0"],
  ["pass its encoding to `inspect`, `prepare table` or `predict`, such as --encoding", "set --encoding to its encoding, such as"],
  [/Pass --date-order [^.]*/, "Choose a --date-order"],
  ["pass its encoding, such as --encoding", "set --encoding, such as to"],
  ["or --encoding utf-16", "or utf-16"],
];

/** Replace each option in `message` by its control's label, and with `revealsControls`, open that control's group. */
function translateOptions(message, revealsControls) {
  const rephrased = EQUIVALENT_PHRASES.reduce((text, [phrase, equivalent]) => text.replace(phrase, equivalent), message);
  return rephrased.replace(OPTION_PATTERN, (match, flag, keyword) => {
    const controls = document.querySelectorAll(`[name="${keyword ?? flag.replaceAll("-", "_")}"]`);
    const label = [...controls].find((control) => !control.closest("[hidden]"))?.closest("label");
    if (!label) return match;
    if (revealsControls) label.closest("details")?.setAttribute("open", "");
    return `“${label.querySelector("span").textContent}”`;
  });
}

export function createError(message) {
  return createElement("p", { className: "error", role: "alert" }, translateOptions(message, true));
}

export function createNote(message) {
  return createElement("p", { className: "note" }, translateOptions(message, false));
}
