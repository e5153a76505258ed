// Every row is in the page. This shows a page of those that hold all the words typed.
const plain = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();

for (const list of document.querySelectorAll(".searchable")) {
  const input = list.querySelector("input");
  const more = list.querySelector("button");
  const rows = Array.from(list.querySelectorAll("tbody tr"));
  const firstPage = Number(list.dataset.page);
  let texts = null;
  let limit = firstPage;

  const show = () => {
    const words = plain(input.value).split(/\s+/).filter(Boolean);
    if (words.length) texts ??= rows.map((row) => plain(Array.from(row.cells, (cell) => cell.textContent).join(" ")));
    let found = 0;
    rows.forEach((row, index) => {
      row.hidden = !words.every((word) => texts[index].includes(word)) || ++found > limit;
    });
    list.querySelector("output").textContent = found
      ? `Showing ${Math.min(found, limit).toLocaleString("en")} of ${found.toLocaleString("en")}`
      : "Nothing matches";
    more.hidden = found <= limit;
  };

  input.addEventListener("input", () => {
    limit = firstPage;
    show();
  });
  more.addEventListener("click", () => {
    limit += 100;
    show();
  });
  show();
}
