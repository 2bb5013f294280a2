"""What the names of GGUF files say: which hold a model, which form a split set, and which a tag such as Q4_K_M means.

This is apart from the package `gguf` beside it, so that other checkpoints load without that being imported.
"""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from .files import CheckpointError

_SPLIT = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_DRAFTS = r"(mtp|dflash|eagle3|dspark)-"
# A model that was quantised with an importance matrix may say so in its name, but then beside its own type.
_COMPANION = re.compile(rf"mmproj|^imatrix|^(?!.*[-_.][IT]?Q[1-6]_).*imatrix|^{_DRAFTS}|^\.", re.IGNORECASE)
_TAG = re.compile(r"(?:^|[-./])((?:UD-)?(?:[IT]?Q\d|B?F\d\d|[A-Z]{2}FP\d)\w*)", re.IGNORECASE)
_DEFAULT_TAGS = "Q4_K_M", "Q8_0"
_SNAPSHOT = re.compile(r"/snapshots/[0-9a-f]{40}$")
_PROJECTOR_TYPES = "bf16", "f16", "f32", "q8_0"
_NOT_A_MODELS_NAME = re.compile(r"mmproj|\bmodel\b|\b(b?fp?(16|32)|q\d\w*)\b|\.gguf$|[\W_]")


def is_gguf(path: Path) -> bool:
    """By its name, or else by its first bytes, since a cache may name a file by its hash."""
    if not path.is_file() or path.suffix.lower() == ".gguf":
        return path.is_file()
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error


def parts_of(name: str) -> list[str]:
    """All files of the split set that this one belongs to, or only itself."""
    if not (split := _SPLIT.fullmatch(name)) or not 1 <= int(split["number"]) <= int(split["count"]):
        return [name]
    stem, count, suffix = split.group("stem", "count", "suffix")
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each model. Vision towers, importance matrices and draft models are left out."""
    files = (name for name in names if name.lower().endswith(".gguf"))
    models = {parts_of(name)[0] for name in files if not _COMPANION.search(PurePosixPath(name).name)}
    return sorted(models, key=lambda name: (bool(re.search(_DRAFTS, name)), name))


def files_in(folder: Path) -> list[str]:
    """Repositories often have a subfolder for each split set."""
    return [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]


def folder_of_repository(model: Path) -> Path:
    """The model's folder, or the one above if that is named for its type or split set, or is in a hub snapshot."""
    folder, split = model.parent, _SPLIT.fullmatch(model.name)
    named = _TAG.fullmatch(folder.name) or (split and split["stem"] == folder.name and _TAG.search(folder.name))
    return folder.parent if named or _SNAPSHOT.search(folder.parent.as_posix()) else folder


def projectors_for(model: str, names: Iterable[str]) -> list[str]:
    """The mmproj files that may be this model's, best first. They lie in its folder, or at the top.

    One that is named for this model comes before one that is named for none, and floats before Q8_0. One that is named
    for another of the models is left out, since a fine-tune's tower fits its siblings too.
    """
    names, folder = [name for name in names if name.lower().endswith(".gguf")], PurePosixPath(model).parent
    own, *others = (_subject_of(name) for name in (model, *models_among(names)))
    ranked = []
    for name in names:
        file, subject = PurePosixPath(name.lower()), _subject_of(name)
        if "mmproj" not in file.name or file.name.startswith("."):
            continue
        beside = PurePosixPath(name).parent == folder
        if (beside or "/" not in name) and (subject in own or not any(subject in other for other in others)):
            kind = next((rank for rank, tag in enumerate(_PROJECTOR_TYPES) if tag in file.name), len(_PROJECTOR_TYPES))
            ranked.append((not beside, -len(subject) if subject in own else 1, kind, name))
    return [name for *_, name in sorted(ranked)]


def _subject_of(name: str) -> str:
    """The letters and digits of a file's name that say which model it is of."""
    return _NOT_A_MODELS_NAME.sub("", PurePosixPath(name.lower()).name)


def choose(repository: str, models: list[str], tag: str | None) -> str:
    """As in llama.cpp: the first with the tag as a whole word in its path. The default is Q4_K_M, Q8_0 or the first."""
    if not models:
        raise CheckpointError(f"{repository} holds no model in GGUF format")
    for wanted in [tag] if tag else _DEFAULT_TAGS:
        for name in models:
            if re.search(rf"(^|[-./]){re.escape(wanted)}([-./]|$)", name, re.IGNORECASE):
                return name
    if tag:
        tags = dict.fromkeys(_tag_of(name) for name in models)
        raise CheckpointError(f"{repository} has no GGUF file with the tag {tag!r}; it has {', '.join(tags)}")
    return models[0]


def _tag_of(name: str) -> str:
    """The whole name, if no tag in it would choose this file."""
    return str([name, *_TAG.findall(name)][-1])
