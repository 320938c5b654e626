import { createButton, createElement, createRow, createSection } from "./dom.js";
import { createError } from "./messages.js";
import { sendRequest } from "./request.js";

const FORMAT_NAMES = { ".xlsx": "Excel", ".csv": "CSV", ".jsonl": "JSON Lines", ".vtt": "Subtitles", ".html": "HTML" };
const OBJECT_URL_LIFETIME_MS = 60_000;

/** Fetch `url` and save it. A plain link would save an error response as the file. */
async function saveFile(url, baseName) {
  const href = URL.createObjectURL(await (await sendRequest(url)).blob());
  const download = [baseName, new URL(url, location).pathname.split("/").at(-1)].filter(Boolean).join("-");
  createElement("a", { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
}

/** Return a button for each suffix, which downloads `getUrl(suffix)` under a name that starts with `baseName`. */
export function createDownloads(heading, suffixes, baseName, getUrl) {
  const errors = createElement("div");
  const buttons = suffixes.map((suffix) =>
    createButton(FORMAT_NAMES[suffix], async ({ currentTarget: button }) => {
      errors.replaceChildren();
      button.disabled = true;
      await saveFile(getUrl(suffix), baseName).catch((error) => errors.append(createError(error.message)));
      button.disabled = false;
    }),
  );
  return Object.assign(createSection(heading, createRow(buttons), errors), { role: "group", ariaLabel: heading, className: "downloads" });
}
