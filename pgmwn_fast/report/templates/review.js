// The review view. `pipeline/review_view.py` makes its data. Users' text enters the page only as textContent.
const section = document.querySelector("#review");
if (section) startReview(section, JSON.parse(section.dataset.view));

function startReview(section, view) {
  const part = (name) => section.querySelector(`[data-part="${name}"]`);
  const titleOf = (row) => view.products[row][0];
  const labelOf = (row) => view.products[row][1];
  const storageKey = `pgmwn-review-${view.key}`;
  const noCategory = view.categories.length - 1;
  const matchesShown = 8;

  // Each step is a list of [row, category], so that undo takes back a whole group.
  let steps = [];
  let answers = new Map();
  let position = 0;
  let isStored = true;

  function element(tag, text, className = "") {
    return Object.assign(document.createElement(tag), { textContent: text, className });
  }

  function withStorage(action) {
    try {
      if (isStored) action();
    } catch {
      isStored = false;
      part("unsaved").hidden = false;
    }
  }

  // Another tab may have gone on with the same report.
  function load() {
    withStorage(() => (steps = JSON.parse(localStorage.getItem(storageKey) ?? "[]")));
    answers = new Map(steps.flat());
  }

  function changeSteps(change) {
    load();
    const result = change();
    answers = new Map(steps.flat());
    withStorage(() => localStorage.setItem(storageKey, JSON.stringify(steps)));
    return result;
  }

  function moveTo(place) {
    position = Math.max(0, Math.min(place, view.queue.length));
    showRow();
  }

  function moveToOpenRow(start) {
    const place = view.queue.findIndex((entry, index) => index >= start && !answers.has(entry.row));
    moveTo(place < 0 ? view.queue.length : place);
  }

  function answer(category) {
    const entry = view.queue[position];
    if (!entry || category === undefined) return;
    changeSteps(() => steps.push([[entry.row, category]]));
    moveToOpenRow(position + 1);
  }

  function undo() {
    const undone = changeSteps(() => steps.pop());
    const place = undone?.length === 1 ? view.queue.findIndex((entry) => entry.row === undone[0][0]) : -1;
    moveTo(place < 0 ? position : place);
    showGroup();
  }

  function showRow() {
    const entry = view.queue[position];
    part("count").textContent = `${answers.size.toLocaleString("en")} reviewed`;
    part("download").disabled = !answers.size;
    part("row").hidden = !entry;
    part("end").hidden = Boolean(entry);
    if (!entry) return;
    const earlier = answers.has(entry.row) ? `. You chose ${view.categories[answers.get(entry.row)]}` : "";
    part("place").textContent = `Row ${position + 1} of ${view.queue.length.toLocaleString("en")}${earlier}`;
    part("title").textContent = titleOf(entry.row);
    const choices = [labelOf(entry.row), ...entry.suggestions].map((category, index) => {
      const button = element("button", "", index ? "suggested" : "");
      button.append(element("kbd", index || "C"), index ? " " : " Keep ", element("span", view.categories[category]));
      button.addEventListener("click", () => (answer(category), part("card").focus()));
      return button;
    });
    part("choices").replaceChildren(...choices);
    part("similar").replaceChildren(
      ...entry.similar.map((row) => {
        const item = element("li", `${titleOf(row)} `);
        item.append(element("b", view.categories[answers.get(row) ?? labelOf(row)]));
        return item;
      }),
    );
  }

  // The search over the categories.
  const search = part("search");
  let searched = null;
  let matches = [];
  let chosen = 0;

  function showMatches() {
    part("matches").replaceChildren(
      ...matches.map((category, index) => {
        const item = element("li", view.categories[category]);
        item.setAttribute("role", "option");
        item.setAttribute("aria-selected", index === chosen);
        item.addEventListener("click", () => closeSearch(category));
        return item;
      }),
    );
  }

  function findMatches() {
    searched ??= view.categories.map(plain);
    const words = plain(search.value).split(/\s+/).filter(Boolean);
    const found = [...searched.keys()].filter((index) => words.every((word) => searched[index].includes(word)));
    // Shortest first, or "Mugs" could lie behind many longer names that hold it.
    found.sort((first, second) => searched[first].length - searched[second].length);
    [matches, chosen] = [words.length ? found.slice(0, matchesShown) : [], 0];
    showMatches();
  }

  function closeSearch(category) {
    search.value = "";
    findMatches();
    answer(category);
    part("card").focus();
  }

  search.addEventListener("input", findMatches);
  search.addEventListener("keydown", (event) => {
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.isComposing) return;
    if (event.key === "Escape") closeSearch();
    else if (event.key === "Enter" && matches.length) closeSearch(matches[chosen]);
    else if (move && matches.length) {
      event.preventDefault();
      chosen = (chosen + move + matches.length) % matches.length;
      showMatches();
    }
  });

  const actions = {
    c: () => view.queue[position] && answer(labelOf(view.queue[position].row)),
    x: () => answer(noCategory),
    "/": () => search.focus(),
    u: undo,
    arrowleft: () => moveTo(position - 1),
    arrowright: () => moveTo(position + 1),
  };
  for (const number of [1, 2, 3]) actions[number] = () => answer(view.queue[position]?.suggestions[number - 1]);
  part("card").addEventListener("keydown", (event) => {
    const action = actions[event.key.toLowerCase()];
    if (!action || event.target === search || event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
    event.preventDefault();
    part("card").focus(); // the button that had the focus may be replaced
    action();
  });
  for (const button of section.querySelectorAll("[data-key]")) {
    button.addEventListener("click", () => (part("card").focus(), actions[button.dataset.key]()));
  }

  // Groups. A row that has its own review already starts unticked.
  const groupList = part("groups");

  function showGroup() {
    const group = view.groups[groupList?.selectedIndex];
    part("members")?.replaceChildren(
      ...group.rows.map((row) => {
        const label = element("label", "");
        const box = Object.assign(element("input", ""), { type: "checkbox", value: row, checked: !answers.has(row) });
        const earlier = answers.has(row) ? view.categories[answers.get(row)] : "";
        label.append(box, ` ${titleOf(row)} `, element("b", earlier));
        return label;
      }),
    );
  }

  for (const { rows, size, suggestion } of view.groups) {
    const count = size > rows.length ? `${rows.length} of ${size.toLocaleString("en")}` : size;
    const names = [labelOf(rows[0]), suggestion].map((category) => view.categories[category]);
    groupList.append(element("option", `${count} in ${names[0]} that look like ${names[1]}`));
  }
  groupList?.addEventListener("change", showGroup);
  part("accept")?.addEventListener("click", () => {
    const { suggestion } = view.groups[groupList.selectedIndex];
    const step = Array.from(part("members").querySelectorAll(":checked"), (box) => [Number(box.value), suggestion]);
    if (step.length) changeSteps(() => steps.push(step));
    moveToOpenRow(position);
    showGroup();
  });

  part("download").addEventListener("click", () => {
    load();
    const reviewed = Array.from(answers, ([row, category]) =>
      view.records[row].with(-1, view.writtenCategories[category]),
    );
    const lines = [view.header, ...reviewed, ...view.earlier].map((cells) =>
      cells.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(","),
    );
    const file = new Blob([`\ufeff${lines.join("\r\n")}\r\n`], { type: "text/csv" });
    Object.assign(element("a", ""), { href: URL.createObjectURL(file), download: "reviews.csv" }).click();
  });

  addEventListener("storage", () => (load(), showRow(), showGroup()));
  load();
  moveToOpenRow(0);
  showGroup();
}
