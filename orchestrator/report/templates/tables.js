// Sorting, filtering and paging of the tables that the page already holds.

const collator = new Intl.Collator("en", { numeric: true });

function wordsOf(query) {
  return query.toLowerCase().split(/\s+/).filter(Boolean);
}

function compareCells(first, second, direction) {
  const [a, b] = [first.dataset.order, second.dataset.order];
  if (a !== undefined && b !== undefined) return direction * (a - b);
  // Whichever way a column is sorted, numbers come first and empty cells last.
  if (a !== b) return a === undefined ? 1 : -1;
  if (!first.textContent || !second.textContent) return !first.textContent - !second.textContent;
  return direction * collator.compare(first.textContent, second.textContent);
}

function enliven(box) {
  const body = box.querySelector("tbody"), more = box.querySelector(".more"), filter = box.querySelector("[type=search]");
  const rows = [...body.rows], headers = [...box.querySelectorAll("th")];
  const state = stateOf(box, { limit: Number(box.dataset.page) });

  function show() {
    const words = wordsOf(filter?.value ?? "");
    let found = 0;
    for (const row of rows) {
      const text = words.length ? [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase() : "";
      row.hidden = !words.every((word) => text.includes(word)) || ++found > state.limit;
    }
    more.hidden = found <= state.limit;
    more.textContent = `Show more (${(found - state.limit).toLocaleString("en")} left)`;
  }

  function sort(header, direction) {
    const column = headers.indexOf(header);
    Object.assign(state, { column: header.textContent, direction });
    for (const other of headers) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    rows.sort((a, b) => compareCells(a.cells[column], b.cells[column], direction));
    show();
    body.append(...rows);
  }

  for (const header of headers) header.addEventListener("click", () => sort(header, header.getAttribute("aria-sort") === "ascending" ? -1 : 1));
  filter?.addEventListener("input", show);
  more.addEventListener("click", () => { state.limit *= 5; show(); });
  const sorted = headers.find((header) => header.textContent === state.column);
  if (sorted) sort(sorted, state.direction);
  else show();
}

starters.push(() => document.querySelectorAll(".table").forEach(enliven));
