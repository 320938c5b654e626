export function formatPercentage(fraction) {
  return `${Math.round(100 * fraction)}%`;
}

export function formatTime(seconds) {
  const [hours, minutes] = [Math.floor(seconds / 3600), Math.floor(seconds / 60) % 60];
  const padNumber = (number) => String(Math.floor(number)).padStart(2, "0");
  return `${hours ? `${hours}:${padNumber(minutes)}` : minutes}:${padNumber(seconds % 60)}`;
}

export function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatName(name) {
  return name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
}

/** A speaker is a channel's number or a transcript's name. */
export function formatSpeaker(speaker) {
  return typeof speaker === "number" ? `Speaker ${speaker}` : speaker;
}
