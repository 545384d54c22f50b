// Figures as people read them. A figure that is not known shows as a dash.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const SPANS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];

export const count = (number) => (number == null ? "–" : number.toLocaleString("en-US"));

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function size(bytes) {
  if (bytes == null) return "–";
  let unit = 0;
  for (; bytes >= 1000 && unit < UNITS.length - 1; unit++) bytes /= 1024;
  return `${bytes.toFixed(unit && bytes < 99.95 ? 1 : 0)} ${UNITS[unit]}`;
}

export const rate = (bytes) => (bytes == null ? "–" : `${size(bytes)}/s`);

export function duration(seconds) {
  const [unit, length] = SPANS.find(([, each]) => seconds >= each) ?? SPANS.at(-1);
  return `${Number((Math.max(0, seconds) / length).toFixed(1))} ${unit}`;
}

export const ago = (seconds) => (seconds == null ? "–" : `${duration(Math.round(seconds))} ago`);

/** A record's time, which is in microseconds. */
export function exactly(micros, digits = 3) {
  const fraction = String(micros % 1e6).padStart(6, "0").slice(0, digits);
  return `${moment(Math.floor(micros / 1e6))}.${fraction}`;
}

/** In UTC, as are the logs and the folders of a store. */
export const moment = (unix) => new Date(unix * 1000).toISOString().slice(0, 19).replace("T", " ");
