// Figures as people read them. A figure that is not known shows as a dash, never as zero.

export const UNKNOWN = "–";

const known = (format) => (value) => (typeof value === "number" ? format(value) : UNKNOWN);
const numbers = (options) => known(new Intl.NumberFormat("en", options).format);

export const count = numbers({ maximumFractionDigits: 0 });
export const compact = numbers({ notation: "compact", maximumFractionDigits: 1 });
const tenths = numbers({ maximumFractionDigits: 1 });

export const rate = known((value) => `${value < 10 ? tenths(value) : count(value)}/s`);

export const bytes = known((value) => {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return `${tenths(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

export const duration = known((ms) => {
  const s = Math.floor(ms / 1000);
  const [min, hours, days] = [60, 3600, 86400].map((unit) => Math.floor(s / unit));
  if (days) return `${days} d ${hours % 24} h`;
  if (hours) return `${hours} h ${min % 60} min`;
  if (min) return s % 60 ? `${min} min ${s % 60} s` : `${min} min`;
  return s ? `${s} s` : "< 1 s";
});

export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");

export const moment = (time) => new Date(time).toLocaleString("sv");

export const plural = (number, one, many = `${one}s`) =>
  `${count(number)} ${number === 1 ? one : many}`;

/** A counter that has never moved is left out of `message_stats`. */
export const rateOf = (object, counter) => object.message_stats?.[`${counter}_details`]?.rate ?? 0;
