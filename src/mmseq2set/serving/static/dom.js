/** Create an element. String children become text nodes, so user input is never parsed as HTML. */
export function createElement(tag, { style = {}, ...properties } = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}

export function createButton(content, onclick, properties = {}) {
  return createElement("button", { type: "button", onclick, ...properties }, content);
}

export function createHint(text) {
  return createElement("p", { className: "hint" }, text);
}

export function createRow(...children) {
  return createElement("div", { className: "row" }, ...children);
}

export function createSection(heading, ...children) {
  return createElement("div", {}, createElement("h2", {}, heading), ...children);
}

/** Return a <select> for `choices`, which are [value, text] pairs. */
export function createSelect(choices, onchange, properties = {}) {
  const options = choices.map(([value, text]) => new Option(text, value));
  return createElement("select", { onchange, ...properties }, options);
}

export function createControl(label, input) {
  return createElement("label", { className: "control" }, createElement("span", { className: "name" }, label), input);
}
