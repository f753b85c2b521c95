"""Where the public files are published, and their SHA-256 where it is known."""

from os import PathLike
from pathlib import Path

StrPath = str | PathLike[str]

_FREDJO = "https://www.fredjo.com/files/"
_ACIC = (
    "https://raw.githubusercontent.com/BiomedSciAI/causallib/"
    "803a4d34eaf09980258b498631d6af15017528dc/causallib/datasets/data/acic_challenge_2016/"
)
_TWINS = (
    "https://raw.githubusercontent.com/jsyoon0823/GANITE/"
    "e2997317d5e8699d6fd56e704cae35890f5599c8/data/"
)
_CENSUS = "https://archive.ics.uci.edu/ml/machine-learning-databases/census1990-mld/"
HILLSTROM = "Kevin_Hillstrom_MineThatData_E-MailAnalytics_DataMiningChallenge_2008.03.20.csv"

_SOURCES = {
    "ihdp_npci_1-100.train.npz": (
        _FREDJO,
        "750697c71b4f8d7a3aafff771b56a4ac4cd83ec649bf69afb04f8a5aee41a240",
    ),
    "ihdp_npci_1-100.test.npz": (
        _FREDJO,
        "a70a8acbcc4e8deb677cc9bf9e9dabeb17caaa37cdbb1d7ba06be7ffb929c41c",
    ),
    "jobs_DW_bin.new.10.train.npz": (_FREDJO, None),
    "jobs_DW_bin.new.10.test.npz": (
        _FREDJO,
        "11c198167ef322af50e48eb9d48857d6a76d8dea5eadfb2d60d4a82a6357e39f",
    ),
    "Twin_data.csv.gz": (
        _TWINS,
        "0128e5dfdeb468e85fd2818330beff49d4d433b7f7d56d3eb678f87ab15b00a9",
    ),
    "USCensus1990.data.txt": (
        _CENSUS,
        "38e99f50855ddc03167b715b36519ef40b77295ae4e85dfef0c6429ac79ed799",
    ),
    HILLSTROM: (
        "https://www.minethatdata.com/",
        "0e5893329d8b93cefecc571777672028290ab69865718020c78c7284f291aece",
    ),
    "x.csv": (_ACIC, "0d6387ad45d23e54b11cbf967248fb68ad5e578db80d193208b8b4c98b1ed0c1"),
    "zymu_1.csv": (_ACIC, "002fad96bb55d54edec08a0af46ef4f8ad69e0cfe6294ab48f351f22976a6e76"),
    "zymu_2.csv": (_ACIC, "bc3a03bb461bb1629add09c01dfc77053cf36e8faf8e48a7645b35ddb4005d1c"),
    "zymu_3.csv": (_ACIC, "8090562d3fcf5a3b02ff5493592a2880b95b106e1c12e2c3a6e6c28ae8468ff6"),
    "zymu_4.csv": (_ACIC, "61b405c545a451b7e2ce31614150834f94aa4b27069e2755876ed6e11cfee5fd"),
    "zymu_5.csv": (_ACIC, "e350ac76d0b8e83f45f7f04a4b76b9a32a0d53098452075617e61ce62ad0463a"),
    "zymu_6.csv": (_ACIC, "a059950f0b51056660364eca14524a3d3254f93c608d8a1df9240c2c4179a7b5"),
    "zymu_7.csv": (_ACIC, "ac102c3f34680ff901c30fb95985297eea0f20efaf02108f287ceec60b6a2a1f"),
    "zymu_8.csv": (_ACIC, "bbcde6ad666640adcd39fd50cab00865d22b5c463ce9db6d0940d8eccd5afcf3"),
    "zymu_9.csv": (_ACIC, "02663b776fa87cd3d91ee7871e98c1b4d63579957b12ef9bb1ecf367b7afc366"),
    "zymu_10.csv": (_ACIC, "c8ee8ca537ef4315a0ee5753bd01d792a1b3cdacb1fd69e1288b2bb89944d1b7"),
}


def _download(name: str) -> Path:
    import pooch

    address, sha256 = _SOURCES[name]
    return Path(pooch.retrieve(address + name, sha256, name, pooch.os_cache("causal_ppl")))


def single_file(name: str, path: StrPath | None) -> Path:
    """The local copy at `path`, or else the published file, downloaded once."""
    return _download(name) if path is None else Path(path)


def in_folder(name: str, folder: StrPath | None) -> Path:
    """The local copy inside `folder`, or else the published file, downloaded once."""
    return _download(name) if folder is None else Path(folder) / name
