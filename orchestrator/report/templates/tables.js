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
  let limit = Number(box.dataset.page);

  function show() {
    const words = wordsOf(filter?.value ?? "");
    let found = 0;
    for (const row of rows) {
      const text = words.length ? [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase() : "";
      row.hidden = !words.every((word) => text.includes(word)) || ++found > limit;
    }
    more.hidden = found <= limit;
    more.textContent = `Show more (${(found - limit).toLocaleString("en")} left)`;
  }

  headers.forEach((header, column) => header.addEventListener("click", () => {
    const direction = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of headers) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    rows.sort((a, b) => compareCells(a.cells[column], b.cells[column], direction));
    show();
    body.append(...rows);
  }));
  filter?.addEventListener("input", show);
  more.addEventListener("click", () => { limit *= 5; show(); });
  show();
}

document.querySelectorAll(".table").forEach(enliven);
