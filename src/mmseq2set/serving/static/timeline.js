// Renders a timeline: a toolbar, a strip with a lane for each speaker, and a list of utterances. All follow the player.
import { createButton, createElement, createHint, createRow, createSelect } from "./dom.js";
import { formatSpeaker, formatTime } from "./format.js";
import { createChips, getLabelStyle, NEUTRAL_LABEL, sortLabels } from "./labels.js";
import { highlightWords } from "./text.js";

const BACKGROUND_LABELS = [NEUTRAL_LABEL, "inform"]; // any other label determines an utterance's colour
const MIN_WORD_CHANGE = 0.15; // only words that raise a label's probability this much are highlighted
const MIN_BLOCK_PIXELS = 24; // the strip scrolls if the median utterance would be narrower
const MIN_TICK_PIXELS = 64;
const TICK_INTERVALS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600]; // in seconds
const TIME_TOLERANCE = 0.01; // a player rounds the time that it seeks to

function createEntry(utterance, label) {
  const { start, speaker, transcript, voice } = utterance;
  const voiceLabels = voice?.labels.filter((name) => name !== NEUTRAL_LABEL) ?? [];
  const speakerName = speaker && createElement("bdi", { className: "speaker" }, formatSpeaker(speaker));
  const words = createElement("bdi", {}, highlightWords(transcript, utterance, label, MIN_WORD_CHANGE));
  const labels = createRow(createChips(utterance), voiceLabels.length && createHint(`in the voice: ${voiceLabels.join(", ")}`));
  const children = [createElement("time", {}, formatTime(start)), createElement("span", {}, speakerName, " ", words), labels];
  return createElement("button", { type: "button", className: "utterance" }, children);
}

function getMedian(numbers) {
  return numbers.toSorted((first, second) => first - second)[numbers.length >> 1];
}

function getDistance({ start, end }, time) {
  return Math.max(0, start - time, time - end);
}

export class Timeline {
  /** `player` is undefined for a transcript without a recording. Listeners are removed when `signal` aborts. */
  constructor(utterances, recordingDuration, player, signal) {
    this.player = player;
    this.duration = utterances.reduce((maximum, { end }) => Math.max(maximum, end), recordingDuration ?? 0) || 1;
    this.items = utterances.map((utterance) => {
      const labels = sortLabels(utterance);
      const label = labels.find((name) => !BACKGROUND_LABELS.includes(name)) ?? labels[0] ?? "";
      return { ...utterance, label, entry: createEntry(utterance, label), blocks: [] };
    });
    for (const item of this.items) item.entry.onclick = () => this.selectItem(item);
    this.playheads = [];
    this.list = createElement("div", { className: "list" }, this.items.map(({ entry }) => entry));

    const itemsBySpeaker = Map.groupBy(this.items, ({ speaker }) => speaker);
    const speakers = [...itemsBySpeaker.keys()];
    if (speakers.every((speaker) => typeof speaker === "number")) speakers.sort();
    const lanes = speakers.map((speaker) => {
      const name = formatSpeaker(speaker) ?? (speakers.length > 1 ? "Unknown speaker" : "All speech");
      return this.createLane(itemsBySpeaker.get(speaker), name);
    });
    this.overview = this.createStrip([this.createLane(this.items)], "strip overview");
    this.strip = this.createStrip(lanes, "strip");
    this.scroller = createElement("div", { className: "scroller" }, this.strip);
    const children = [this.createToolbar(), this.overview, this.scroller, this.list];
    this.element = createElement("div", { className: "timeline", role: "group", ariaLabel: "Timeline" }, children);

    const observer = new ResizeObserver(() => requestAnimationFrame(() => this.updateScale()));
    observer.observe(this.element);
    signal.addEventListener("abort", () => observer.disconnect());
    player?.addListener(() => this.followPlayer(), signal);
    this.filterByLabel("");
    this.showTime(0);
  }

  createToolbar() {
    const labels = this.items.flatMap((item) => item.labels);
    const groups = [...Map.groupBy(labels, (label) => label)].toSorted(([, first], [, second]) => second.length - first.length);
    const choices = [["", "All labels"], ...groups.map(([label, { length }]) => [label, `${label} (${length})`])];
    const filter = createSelect(choices, () => this.filterByLabel(filter.value), { ariaLabel: "Show utterances with" });
    this.playButton = createButton("Play", () => this.togglePlayback(), { className: "play", hidden: !this.player });
    this.clock = createHint("");
    return createElement("div", { className: "row toolbar" }, this.playButton, this.clock, filter);
  }

  createLane(items, name) {
    const blocks = items.map((item) => {
      const style = { left: this.getOffset(item.start), width: this.getOffset(item.end - item.start) };
      item.blocks.push(createElement("span", { style, title: `${formatTime(item.start)} ${item.labels.join(", ")}` }));
      return item.blocks.at(-1);
    });
    const lane = createElement("div", { className: "lane" }, blocks);
    // A click between blocks selects the nearest one, since a finger is wider than a block.
    lane.onclick = ({ clientX }) => {
      const { left, width } = lane.getBoundingClientRect();
      const time = (this.duration * (clientX - left)) / width;
      const laneItems = items.filter(({ entry }) => !entry.hidden);
      const candidates = laneItems.length ? laneItems : this.visibleItems;
      this.selectItem(candidates.reduce((best, item) => (getDistance(item, time) < getDistance(best, time) ? item : best)));
    };
    return [name && createElement("bdi", { className: "lane-name" }, name), lane];
  }

  createStrip(lanes, className) {
    this.playheads.push(createElement("div", { className: "playhead" }));
    const children = [...lanes.flat(), createElement("div", { className: "axis" }), this.playheads.at(-1)];
    return createElement("div", { className }, children);
  }

  getOffset(time) {
    return `${(100 * time) / this.duration}%`;
  }

  /** Widen the strip until its blocks can be tapped. An overview then shows the whole recording. */
  updateScale() {
    const availableWidth = this.element.clientWidth;
    if (!availableWidth) return;
    const medianDuration = Math.max(1, getMedian(this.items.map(({ start, end }) => end - start)));
    const width = Math.max(availableWidth, Math.ceil((MIN_BLOCK_PIXELS * this.duration) / medianDuration));
    this.strip.style.width = `${width}px`;
    this.overview.hidden = width === availableWidth;
    this.drawTicks(this.strip, width);
    this.drawTicks(this.overview, availableWidth);
  }

  drawTicks(strip, width) {
    const minInterval = (MIN_TICK_PIXELS * this.duration) / width;
    const interval = TICK_INTERVALS.find((seconds) => seconds >= minInterval) ?? 3600 * Math.ceil(minInterval / 3600);
    const ticks = [];
    // The last label ends at its tick, so it needs the space of two.
    for (let time = 0; time < this.duration - 1.5 * minInterval; time += interval) {
      ticks.push(createElement("span", { style: { left: this.getOffset(time) } }, formatTime(time)));
    }
    strip.querySelector(".axis").replaceChildren(...ticks, createElement("span", { className: "end" }, formatTime(this.duration)));
  }

  /** List only the utterances with `label`, and colour their blocks by it. The empty string shows all. */
  filterByLabel(label) {
    for (const item of this.items) {
      item.entry.hidden = Boolean(label) && !item.labels.includes(label);
      for (const block of item.blocks) {
        block.classList.toggle("filtered", item.entry.hidden);
        for (const property of Object.entries(getLabelStyle(item.entry.hidden ? "" : label || item.label))) {
          block.style.setProperty(...property);
        }
      }
    }
    this.visibleItems = this.items.filter(({ entry }) => !entry.hidden);
    this.list.scrollTop = 0;
  }

  selectItem(item) {
    this.player?.playFrom(item.start);
    this.showTime(item.start);
    this.setCurrentItem(item);
    item.entry.scrollIntoView({ block: "nearest" });
  }

  togglePlayback() {
    const { media } = this.player;
    if (media.paused) this.player.playFrom(media.ended ? 0 : media.currentTime);
    else media.pause();
  }

  followPlayer() {
    const { currentTime, paused } = this.player.media;
    this.playButton.textContent = paused ? "Play" : "Pause";
    this.showTime(currentTime);
    const isPlaying = ({ start, end }) => start - TIME_TOLERANCE <= currentTime && currentTime < end;
    // Utterances may overlap, and the selected one has priority.
    if (!this.currentItem || !isPlaying(this.currentItem)) this.setCurrentItem(this.items.findLast(isPlaying));
  }

  showTime(time) {
    this.clock.textContent = `${formatTime(time)} / ${formatTime(this.duration)}`;
    for (const playhead of this.playheads) playhead.style.left = this.getOffset(Math.min(time, this.duration));
  }

  /** Mark `item`, and scroll the list and the strip to it. The page itself does not scroll during playback. */
  setCurrentItem(item) {
    for (const element of this.element.querySelectorAll(".current")) element.classList.remove("current");
    this.currentItem = item;
    if (!item) return;
    const { entry, blocks } = item;
    for (const element of [entry, ...blocks]) element.classList.add("current");
    const [list, scroller] = [this.list, this.scroller];
    const isListed = list.scrollTop <= entry.offsetTop && entry.offsetTop + entry.offsetHeight <= list.scrollTop + list.clientHeight;
    if (!entry.hidden && !isListed) list.scrollTop = entry.offsetTop;
    const left = (this.strip.clientWidth * item.start) / this.duration - scroller.scrollLeft;
    if (left < 0 || left > 0.8 * scroller.clientWidth) scroller.scrollLeft += left - scroller.clientWidth / 3;
  }
}
