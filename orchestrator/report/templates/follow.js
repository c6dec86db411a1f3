// Asks the server for newer content, and puts it in place of the old without moving the reader.

const PAUSE_MS = 2000;
const liveWords = document.getElementById("live");
let version = liveWords.dataset.version, isPressed = false;

addEventListener("pointerdown", () => { isPressed = true; }, true);
for (const name of ["pointerup", "pointercancel", "pointermove"]) addEventListener(name, (event) => { isPressed = event.buttons > 0; }, true);

// New elements would end a drag, drop selected text, or close a list.
const isReaderBusy = () => isPressed || !getSelection().isCollapsed || (CSS.supports("selector(:open)") && document.querySelector("select:open"));

function replaceContent(html) {
  const before = keyParts(), focused = document.activeElement;
  const caret = focused.type === "search" && [focused.selectionStart, focused.selectionEnd];
  const scrolls = new Map([...before].map(([key, part]) => [key, [part.scrollLeft, part.scrollTop]]));
  // The page is held by the part that begins nearest to the top of the screen, of those that are still there.
  const anchors = [...before].filter(([, part]) => part.dataset.key !== undefined && !part.matches("nav") && part.checkVisibility())
    .map(([key, part]) => [key, part.getBoundingClientRect().top]).sort((a, b) => Math.abs(a[1]) - Math.abs(b[1]));
  const wasAtTop = scrollY === 0, charts = [...document.querySelectorAll(".js-plotly-plot")];

  document.getElementById("content").innerHTML = html;
  const after = keyParts();
  for (const [key, part] of after) {
    const old = before.get(key);
    if (!old) continue;
    if (part.matches("details")) part.open = old.open;
    if (part.matches("input")) Object.assign(part, { value: old.value, checked: old.checked });
    if (part.matches(".chart")) part.replaceWith(old, ...old.parentElement.querySelectorAll(":scope > .legend"));
  }
  start();
  for (const chart of charts) if (!chart.isConnected) Plotly.purge(chart);

  for (const [key, part] of after) if (scrolls.get(key)?.some(Boolean)) part.scrollTo(...scrolls.get(key));
  const refocused = after.get(keys.get(focused));
  refocused?.focus({ preventScroll: true });
  if (caret) refocused?.setSelectionRange(...caret);
  const [key, top] = anchors.find(([key]) => after.has(key)) ?? [];
  if (key && !wasAtTop) scrollBy(0, after.get(key).getBoundingClientRect().top - top);
}

async function update() {
  const answer = await fetch("content", { headers: { "If-None-Match": version } }).catch(() => null);
  const text = await answer?.text().catch(() => null) ?? null;
  if (text === null) return "Not following: the report command has ended or cannot be reached";
  if (answer.status === 304) return "Following";
  if (!answer.ok) return `Not following: ${text}`;
  if (isReaderBusy()) return "Paused while you select";
  replaceContent(text);
  version = answer.headers.get("ETag");
  return "Following";
}

async function follow() {
  try {
    if (!document.hidden) liveWords.textContent = await update();
  } finally {
    setTimeout(follow, PAUSE_MS);
  }
}

setTimeout(follow, PAUSE_MS);
