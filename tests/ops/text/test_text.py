import numpy as np
import pytest
from onnx import helper
from support import build, check, load

import ortpy
from ortpy.compiler.ops.text import regex

TEXTS = np.array(
    ["The naïve fox, aged 12.", "", "a ab abc", "ÉCOLE", "x\n", "a.b", "[1]", "٣", " \t"], object
)


def node(op, outputs=("y",), **attrs):
    return [helper.make_node(op, ["x"], outputs, **attrs)]


@pytest.fixture(params=["re", "re2"])
def engine(request, monkeypatch):
    monkeypatch.setattr(regex, "_cannot_backtrack", lambda pattern: request.param == "re")
    if request.param == "re2":
        pytest.importorskip("re2")


def strings(values):
    return np.array(values, object)


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"\w+", r"\d", r"[\s]*", r"[^\W\d]+", r"\pL+", r"\p{Lu}+", r"[\PL]+", r"[[:alpha:].]+"),
        *(r"x$\n", r"(?m)x$\n", r"x.", r"(?s)x.", r"(?i)école", r"É(?i)cole|A\.B", r"\Qa.b\E"),
        *(r"[][1]+", r"(?P<word>a\b.*)\z", r"\x{663}", r"(?i:X)\s|", r"a{,2}"),
    ],
)
def test_regular_expressions_mean_what_they_do_in_re2(pattern, engine):
    check(node("RegexFullMatch", pattern=pattern), {"x": TEXTS})


@pytest.mark.parametrize("pattern", ["(a", "a)", "[a", "(?=a)", "[[:nothing:]]", r"\p{Nothing}"])
def test_unusable_expressions_are_refused_at_load(pattern, engine):
    with pytest.raises(ortpy.errors.Fail, match="RegexFullMatch"):
        load(build(node("RegexFullMatch", pattern=pattern), {"x": TEXTS}))


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "attrs",
    [
        {"tokenexp": "[a-zA-Z0-9_]+", "mincharnum": 1},
        {"tokenexp": r"\b(\w)\w*", "mincharnum": 2},
        {"tokenexp": r"\w+", "mincharnum": 3},
        {"tokenexp": "a|ab|abc", "mincharnum": 1},
        {"tokenexp": ".", "mincharnum": 1},
        {"tokenexp": "absent", "mincharnum": 1},
        {"separators": [" ", r"[,.]"], "mincharnum": 2},
        {"separators": [""], "mincharnum": 1},
    ],
)
def test_tokenizer(attrs, mark, engine):
    body = node("Tokenizer", domain="com.microsoft", mark=mark, pad_value="#", **attrs)
    check(body, {"x": TEXTS.reshape(3, 3) if mark else TEXTS})


def test_re2_takes_patterns_that_could_backtrack():
    pytest.importorskip("re2")
    x = strings(["a" * 200 + "!", "aaa", "a\udcff"])
    check(node("RegexFullMatch", pattern="(a+)+"), {"x": x}, np.array([False, True, False]))
    check(node("RegexFullMatch", pattern=r"\p{Greek}+"), {"x": strings(["αβ", "ab"])})
    assert type(regex.compile_regex(r"\b\w\w+\b")) is regex.BacktrackingRegex


def test_normalizer_needs_no_locale():
    body = node("StringNormalizer", case_change_action="UPPER", stopwords=["É"], locale="xx_XX")
    check(body, {"x": strings([["é", "straße", "", "naïve"]])}, strings([["STRAßE", "", "NAÏVE"]]))
    check(body, {"x": strings(["é"])}, strings([""]))
    check(body, {"x": strings([])}, strings([]))


def test_integers_as_strings():
    x = np.array([[0, -1, 907], [-(2**63), 2**63 - 1, 10]])
    check("y = Cast<to = 8>(x)", {"x": x}, x.astype(str).astype(object))


def test_split_and_concat():
    check(
        node("StringSplit", ("y", "n"), delimiter=" ", maxsplit=1), {"x": TEXTS[2:]}, outputs="yn"
    )
    check("y = StringConcat(x, z)", {"x": TEXTS[:, None], "z": TEXTS[:2]})
    check("y = StringConcat(x, x)", {"x": strings("a")}, strings("aa"))


@pytest.mark.parametrize("seed", range(12))
def test_tf_idf(seed):
    rng = np.random.default_rng(seed)
    pool, x = np.array([0, 2, 0, 1, 2, 2, 3, 0, 0, 1, 2, 2, 2, 1]), rng.integers(0, 4, (3, 40))
    attrs = {"pool_int64s": pool.tolist()}
    if seed % 2:
        attrs, x = {"pool_strings": pool.astype(str).tolist()}, x.astype(str).astype(object)
    body = node(
        "TfIdfVectorizer",
        mode=["TF", "IDF", "TFIDF"][seed % 3],
        min_gram_length=int(rng.integers(1, 3)),
        max_gram_length=int(rng.integers(2, 4)),
        max_skip_count=int(rng.integers(3)),
        ngram_counts=[0, 2, 8],
        ngram_indexes=rng.permutation(7).tolist(),
        weights=rng.random(7).tolist(),
        **attrs,
    )
    check(body, {"x": x if seed % 4 else x[0]})
