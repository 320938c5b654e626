import { createButton, createElement, createHint, createRow } from "./dom.js";
import { formatCount, formatTime } from "./format.js";

/** Displays the server's progress messages. Its elements persist, so that an update cannot swallow a click. */
export class Progress {
  startTime = performance.now();
  status = createHint("Working…");
  clock = createElement("p", { className: "hint", ariaHidden: true });
  bar = createElement("progress", { ariaLabel: "Progress" });

  constructor(onCancel) {
    this.element = createElement("div", { className: "progress" }, createRow(this.status, this.clock, createButton("Cancel", onCancel)), this.bar);
  }

  update({ completedRowCount, rowCount, step, download }) {
    const descriptions = [];
    let fraction = step?.total ? step.completed / step.total : 0;
    if (rowCount > 1) {
      descriptions.push(`${completedRowCount.toLocaleString("en")} of ${formatCount(rowCount, "row")} done`);
      fraction = completedRowCount / rowCount;
    }
    if (download) {
      descriptions.push(`Downloading ${download.name} for its first use: ${Math.round(download.byteCount / 1e6)} MB`);
      fraction = 0;
    } else if (step) {
      descriptions.push(step.name);
    }
    const status = `${descriptions.join(" · ") || "Working"}…`;
    if (this.status.textContent !== status) this.status.textContent = status;
    this.clock.textContent = formatTime((performance.now() - this.startTime) / 1000);
    if (fraction) this.bar.value = fraction;
    else this.bar.removeAttribute("value");
  }
}
