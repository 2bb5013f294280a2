// Formats numbers and builds elements. Whatever comes from the server is inserted as text, never as markup.

const find = selector => document.querySelector(selector);
const total = counts => Object.values(counts).reduce((sum, value) => sum + value, 0);
const count = value => Math.round(value).toLocaleString("en");
const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const duration = seconds => seconds < 1 ? `${count(1000 * seconds)} ms` : `${seconds.toFixed(2)} s`;
const clock = seconds => new Date(1000 * seconds).toLocaleTimeString("en-GB");
const sentences = (...parts) => parts.filter(Boolean).join(" ");

// Rounds down, so that 100% means all.
const percent = (part, whole) => `${Math.floor(1000 * part / whole) / 10}%`;

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter(Boolean));
  return made;
}

// The nodes of a sentence in which backticks mark flags and fields.
const prose = text => text.split("`").map((part, index) => index % 2 ? element("code", {}, part) : part);

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

// Replacing a node ends a selection in it, so this leaves alone what is unchanged or selected.
function update(target, ...children) {
  const fresh = element("div", {}, ...children);
  if (fresh.innerHTML === target.innerHTML || (target.hasChildNodes() && isSelected(target))) return;
  target.replaceChildren(...fresh.childNodes);
}
