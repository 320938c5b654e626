/** Call `fetch`, and throw the server's message on an error status. */
export async function sendRequest(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The request failed. Check that `mmseq2set app` is still running, and choose any file again.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({ error: "The server failed. See the terminal in which it runs." }));
  throw Object.assign(new Error(body.error), { status: response.status });
}

/** Post `entries`, which are [name, string or File] pairs, as a form. */
export function postForm(url, entries, signal) {
  const body = new FormData();
  for (const [name, value] of entries) body.append(name, value);
  return sendRequest(url, { method: "POST", body, signal });
}

/** Return the [name, value] pairs of the visible controls in `container` that have a value. */
export function getOptionEntries(container) {
  const isSet = (control) => (control.type === "checkbox" ? control.checked : control.value.trim());
  const controls = [...container.querySelectorAll("[name]")].filter((control) => !control.closest("[hidden]") && isSet(control));
  return controls.map((control) => [control.name, control.value]);
}

/** Yield the JSON lines of a response as they arrive. */
export async function* readJsonLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let incompleteLine = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (incompleteLine + chunk.value).split("\n");
    incompleteLine = lines.pop();
    for (const line of lines) yield JSON.parse(line);
  }
}
