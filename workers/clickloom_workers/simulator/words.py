"""The market's language: English for what is common, coined words for the long tail.

A slash separates synonyms.
"""

import numpy as np
import polars as pl

from clickloom_models.jit import Array

TOPICS = {
    "jewelry": (
        "watch/wristwatch/timepiece, ring/band, necklace/pendant, bracelet/bangle,"
        " earrings/studs, brooch/pin, sunglasses/shades,"
        " wallet/billfold, handbag/purse, locket/charm"
    ),
    "shoes": (
        "sneakers/trainers/running shoes, boots/booties, sandals/flip flops, heels/pumps,"
        " slippers/moccasins, loafers/slip ons, cleats/spikes,"
        " clogs/mules, insoles/inserts, oxfords/brogues"
    ),
    "electronics": (
        "laptop/notebook, phone/smartphone/mobile, headphones/earbuds, tv/television,"
        " monitor/display, speaker/soundbar, camera/dslr,"
        " printer/inkjet, router/modem, charger/adapter"
    ),
    "furniture": (
        "sofa/couch/settee, desk/workstation, wardrobe/closet, rug/carpet,"
        " armchair/recliner, bookcase/shelves, lamp/lighting,"
        " curtains/drapes, dresser/bureau, mattress/bed"
    ),
    "clothing": (
        "jacket/coat/parka, dress/gown, pants/trousers, sweater/jumper/pullover,"
        " shirt/blouse, jeans/denim, hat/cap,"
        " scarf/shawl, swimsuit/swimwear, gloves/mittens"
    ),
    "travel": (
        "suitcase/luggage, backpack/rucksack, tent/shelter, flashlight/torch,"
        " duffel/holdall, hammock/swing, cooler/ice box,"
        " flask/bottle, binoculars/scope, umbrella/parasol"
    ),
    "sports": (
        "bike/bicycle, treadmill/running machine, kayak/canoe, weights/dumbbells,"
        " racket/racquet, skateboard/longboard, helmet/headgear,"
        " skis/snowboard, skates/rollerblades, yoga mat/gym mat"
    ),
    "kitchen": (
        "pan/skillet, fridge/refrigerator, stove/cooker/range, blender/mixer,"
        " kettle/teapot, knives/cutlery, mug/cup,"
        " faucet/tap, plates/dishes, toaster/toaster oven"
    ),
    "garden": (
        "mower/lawnmower, grill/barbecue/bbq, shed/cabin, planter/flower pot,"
        " hose/sprinkler, shovel/spade, fence/railing,"
        " gazebo/pergola, shears/pruners, bench/garden seat"
    ),
    "cars": (
        "tires/tyres, wheels/rims, dashcam/car camera, trailer/camper,"
        " headlights/headlamps, wipers/wiper blades, muffler/exhaust,"
        " roof rack/carrier, gps/satnav, jack/lift"
    ),
    "family": (
        "stroller/pram/buggy, crib/cot, costume/outfit, toys/playset,"
        " diapers/nappies, puzzle/jigsaw, doll/figure,"
        " blanket/quilt, highchair/booster, scooter/trike"
    ),
    "pets": (
        "leash/dog lead, aquarium/fish tank, kennel/dog house, cage/crate,"
        " collar/harness, feeder/bowl, hutch/coop,"
        " scratcher/cat tree, brush/comb, birdhouse/nest box"
    ),
}
ATTRIBUTES = (
    "metal/steel, black/dark, small/compact/mini, large/big/xl, vintage/retro/classic, kids/junior,"
    " mens/men, womens/ladies, waterproof/weatherproof, luxury/premium/designer, white/ivory,"
    " light/lightweight, used/secondhand/preowned, modern/contemporary, red/crimson, blue/navy,"
    " custom/personalized, durable/rugged/heavy duty, portable/travel, gold/golden, eco/recycled,"
    " gray/grey, professional/pro, handmade/artisan"
)
# What a searcher is after: words before the product, words after it, and the phrases that suit.
MOTIVES = (
    (
        "cheap/discount/budget/low cost",
        "on sale/deals/clearance/coupon code",
        "20% off today/lowest prices/huge clearance sale/half price/save up to 50%",
    ),
    (
        "best/top rated/compare/good",
        "reviews/ratings/buying guide/comparison",
        "five star reviews/award winning/expert picks/trusted since 1985/top brands",
    ),
    (
        "buy/order/shop/where to buy",
        "online/next day/in stock/delivery",
        "free shipping/ships today/in stock now/easy returns/order online",
    ),
    (
        "local/nearby/find/nearest",
        "near me/store/outlet/open now",
        "visit our showroom/local pickup/open late/find a store/family owned",
    ),
    (
        "how to fix/how to clean/diy/what is",
        "repair/manual/parts/instructions",
        "spare parts/lifetime warranty/free advice/official site/learn more",
    ),
)
VERBS = "Shop/Find/Discover/Browse/Compare/Get/Explore/Choose"
SHOPS = "Store/Online/Sale/Outlet/Collection/Direct"

_ONSETS = "b/br/c/ch/cl/cr/d/dr/f/fl/g/gl/gr/h/j/k/l/m/n/p/pl/r/s/sh/sp/st/t/tr/v/w"
_VOWELS = "a/e/i/o/u/a/e/i/o/ea/oo/ai"
_MIDDLES = "b/ck/d/l/ll/m/mb/n/nd/nt/p/r/rd/rl/rv/s/st/t/v/x"
_ENDINGS = "er/et/on/le/y/o/a/in/ex/el/ow/ic/ent/ora/ster/ing/ity/ware/ford/line/ano/ium/ette/ley"


def synonyms(groups: list[str]) -> pl.Series:
    """Three spellings for each group, at 3 * group + form. A shorter group repeats its first."""
    return pl.Series(
        [(group.strip().split("/") * 3)[form] for group in groups for form in range(3)]
    )


def pick(rng: np.random.Generator, choices: str, count: int) -> pl.Series:
    words = pl.Series(choices.split("/"))
    return words.gather(rng.integers(len(words), size=count))


def coin(rng: np.random.Generator, count: int) -> pl.Series:
    """Distinct pronounceable words, such as "brandet" and "glimora"."""
    words = pl.Series(dtype=pl.String)
    while len(words) < count:
        onset, vowel, middle, link, bridge, ending = (
            pick(rng, part, count)
            for part in (_ONSETS, _VOWELS, _MIDDLES, "a/e/i/o", "l/n/r/t/v/m", _ENDINGS)
        )
        third = only(link + bridge, rng.random(count) < 0.25).fill_null("")
        words = words.append(onset + vowel + middle + third + ending).unique(maintain_order=True)
    return words.head(count)


def misspell(words: pl.Series, uniform: Array) -> pl.Series:
    """Drop, double or swap one letter after the first."""
    choice = (uniform * 3 * (words.str.len_chars().to_numpy() - 1)).astype(np.int64)
    word, at, slip = pl.col("word"), pl.col("at"), pl.col("slip")
    letter, following = word.str.slice(at, 1), word.str.slice(at + 1, 1)
    middle = (
        pl.when(slip == 0)
        .then(following)
        .when(slip == 1)
        .then(letter + letter + following)
        .otherwise(following + letter)
    )
    frame = pl.DataFrame({"word": words, "at": 1 + choice // 3, "slip": choice % 3})
    return frame.select(word.str.slice(0, at) + middle + word.str.slice(at + 2)).to_series()


def only(words: pl.Series, where: Array) -> pl.Series:
    """Null elsewhere."""
    return words.set(pl.Series(~where), None)


def sentence(*parts: pl.Series) -> pl.Series:
    """The parts that are not null, with spaces between."""
    return pl.select(pl.concat_str(parts, separator=" ", ignore_nulls=True)).to_series()


def ids(prefix: str, numbers: Array) -> pl.Series:
    return prefix + pl.Series(numbers).cast(pl.String)
