// Arithmetic on lists, and numbers as text.

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const clamp = (number, least, most) => Math.min(Math.max(number, least), most);
const between = (first, last) => Array.from({ length: last + 1 - first }, (_, n) => first + n);
const distinct = (items) => [...new Set(items)];

const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const rounded = (number) => THREE_DIGITS.format(number);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// `units` are a thousand times apart, and the first stands for `smallest`.
function inUnits(number, smallest, units) {
  const step = clamp(Math.floor(Math.log10(number / smallest) / 3), 0, units.length - 1);
  return `${rounded(number / smallest / 1000 ** step)} ${units[step]}`;
}

const inBytes = (bytes) => inUnits(bytes, 1, ["B", "kB", "MB", "GB"]);
const inSeconds = (seconds) => inUnits(seconds, 1e-6, ["µs", "ms", "s"]);

// The end of a module's path says the most, so its start is cut.
const shortened = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);
