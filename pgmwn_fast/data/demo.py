"""Makes up a catalogue with a long tail and wrong labels, for trying the product with no data."""

from dataclasses import replace

import numpy as np

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.reading import Reading

_PRODUCTS = {
    "Phone Cases": "phone case|bumper cover|flip wallet for phone|shockproof phone shell",
    "T-Shirts": "t-shirt|crew neck tee|graphic tee|v-neck top",
    "Cables": "usb-c cable|hdmi lead|charging cord|ethernet patch lead",
    "Headphones": "earbuds|over-ear headphones|headset|in-ear monitors",
    "Running Shoes": "running shoes|trail runners|road trainers|racing flats",
    "Mugs": "coffee mug|tea cup|espresso cup|stoneware beaker",
    "Chargers": "wall charger|power adapter|charging pad|car charger",
    "Backpacks": "backpack|daypack|rucksack|school bag",
    "Water Bottles": "water bottle|sports flask|drinking canteen|hydration bottle",
    "Desk Lamps": "desk lamp|reading light|clamp light|task lamp",
    "Hiking Boots": "hiking boots|trekking boots|walking boots|mountain boots",
    "Notebooks": "ruled notebook|dotted journal|spiral pad|composition book",
    "Frying Pans": "frying pan|skillet|omelette pan|griddle pan",
    "Speakers": "bluetooth speaker|soundbar|bookshelf speaker|subwoofer",
    "Sweaters": "sweater|knit jumper|cardigan|pullover",
    "Saucepans": "saucepan|milk pot|stock pot|casserole pot",
    "Floor Lamps": "floor lamp|standing light|arc lamp|uplighter",
    "Pens": "ballpoint pen|gel pen|fountain pen|fineliner",
    "Suitcases": "suitcase|cabin trolley|spinner luggage|carry-on",
    "Tents": "dome tent|camping shelter|tunnel tent|bivvy",
    "Kitchen Knives": "chef's knife|santoku|paring knife|bread knife",
    "Teapots": "teapot|tea infuser pot|tetsubin|tea brewer",
    "Sleeping Bags": "sleeping bag|mummy bag|camping quilt|down sleep sack",
    "Microphones": "microphone|lapel mic|condenser mic|podcast mic",
}
_BRAND_HALVES = ("Nor Vel Kas Tri Lum Ond Bra Zen", "vik ora tex ion aro ely")
_QUALITIES = ["classic", "compact", "premium", "lightweight", "everyday", "durable", "slim", "travel"]
_ENDINGS = ["black", "white", "navy", "red", "green", "grey", "2 pack", "gift box", "large", "small"]

DEMO_ROWS = 1200
DEMO_WRONG_SHARE = 0.15


def demo_catalogue(rows: int = DEMO_ROWS, seed: int = 0) -> Catalogue:
    """Makes titles whose categories follow Zipf's law. `DEMO_WRONG_SHARE` of the labels are drawn again."""
    generator = np.random.default_rng(seed)
    names = list(_PRODUCTS)
    shares = 1 / np.arange(1, len(names) + 1)
    shares /= shares.sum()
    titles, labels = [], []
    for name in generator.choice(names, rows, p=shares).tolist():
        brand = "".join(generator.choice(half.split()) for half in _BRAND_HALVES)
        words = (generator.choice(options) for options in (_QUALITIES, _PRODUCTS[name].split("|"), _ENDINGS))
        titles.append("{} {} {}, {}".format(brand, *words))
        is_redrawn = generator.random() < DEMO_WRONG_SHARE
        labels.append(str(generator.choice(names, p=shares)) if is_redrawn else name)
    return Catalogue(titles, labels, list(range(1, rows + 1)), rows_read=rows)


def demo_pairs(rows: int = DEMO_ROWS, seed: int = 0) -> Catalogue:
    """Makes pairs whose query names the title's product, another of its category, or one of another category."""
    demo, generator = demo_catalogue(rows, seed), np.random.default_rng(seed)
    category_of = {product: name for name, products in _PRODUCTS.items() for product in products.split("|")}
    labels = generator.choice(["Exact", "Substitute", "Irrelevant"], rows, p=[0.6, 0.25, 0.15]).tolist()
    queries = []
    for title, label in zip(demo.titles, labels, strict=True):
        own = title.split(maxsplit=2)[2].partition(",")[0]
        relations = {
            product: "Substitute" if name == category_of[own] else "Irrelevant"
            for product, name in category_of.items()
        }
        relations[own] = "Exact"
        product = generator.choice([product for product, relation in relations.items() if relation == label])
        queries.append(f"{generator.choice(_QUALITIES)} {product}")
    return replace(demo, labels=labels, queries=queries, reading=Reading(has_queries=True))
