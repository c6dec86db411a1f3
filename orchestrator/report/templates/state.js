// What the reader has done to each part of the page, kept apart from the elements, which a followed report replaces.

// Each brings some of the content's elements to life.
const starters = [];
const states = new Map();

// A part's key is its `data-key` under those of the parts around it, with a count among equals.
const keys = new WeakMap();

function keyParts() {
  const parts = new Map();
  for (const part of document.querySelectorAll("[data-key], .chart, .scroll, pre, .steps, input:not(.light), summary, button")) {
    if (part.matches(".curves figure *, .legend *, .chart *")) continue;
    const around = part.parentElement.closest("[data-key]");
    const path = `${keys.get(around) ?? ""}/${part.dataset.key ?? `${part.localName}.${part.classList[0] ?? part.name}`}`;
    let key = path;
    for (let count = 2; parts.has(key); count++) key = `${path}#${count}`;
    keys.set(part, key);
    parts.set(key, part);
  }
  return parts;
}

function stateOf(part, first) {
  if (!states.has(keys.get(part))) states.set(keys.get(part), first);
  return states.get(keys.get(part));
}
