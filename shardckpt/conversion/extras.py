"""The files that make weights and a config a whole model: its tokenizer, its processor and its own code.

They are known by their names. Whatever else lies in a folder may be private, and stays there.
"""

import re
from collections.abc import Collection, Iterator, Mapping

from shardckpt.conversion.small_files import read_json, read_small
from shardckpt.format.trees import leaves
from shardckpt.run.beside import files_below
from shardckpt.storage.location import Location

_OF_A_TOKENIZER = re.compile(
    r"(\w*tokenizer\w*|\w*vocab\w*|special_tokens_map|added_tokens|chat_template|merges|normalizer|tekken)"
    r"\.(json|txt|jinja)|[\w.-]+\.(model|spm|tiktoken)(\.v\d+)?|bpe\.codes|dict\.txt"
    r"|(additional_chat_templates|\w+_tokenizer)/[^/]+"
)
_OF_A_PROCESSOR = re.compile(r"(\w*processor|generation)_config\.json")
_OF_SENTENCE_TRANSFORMERS = re.compile(
    r"(modules|sentence_\w+_config|config_sentence_transformers)\.json|\d+_[A-Z]\w+/[^/]+"
)
_CONFIG = "config.json"
_MODULE = re.compile(r"(?:.*--)?(\w+)\.\w+")
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from\s+\.(\w+)|from\s+\.\s+import\s+(\w+))", re.MULTILINE)


def is_an_extra(path: str) -> bool:
    return any(each.fullmatch(path) for each in (_OF_A_TOKENIZER, _OF_A_PROCESSOR, _OF_SENTENCE_TRANSFORMERS))


def is_of_a_tokenizer(path: str) -> bool:
    return bool(_OF_A_TOKENIZER.fullmatch(path))


def model_extras(folder: Location, names: Collection[str]) -> dict[str, Location]:
    """In a model's folder, whose top has these names. Code comes with the config that names it."""
    inner = (path for name in names if is_an_extra(f"{name}/file") for path in _files_in(folder, name))
    files = {path: folder / path for path in (*names, *inner)}
    extras = extras_among(files)
    if _CONFIG in files and any(name.endswith(".py") for name in extras):
        extras[_CONFIG] = files[_CONFIG]
    return extras


def _files_in(folder: Location, name: str) -> Iterator[str]:
    if (entry := (folder / name).stat()) and entry.is_folder:
        yield from files_below(folder / name, f"{name}/")


def extras_among(files: Mapping[str, Location]) -> dict[str, Location]:
    wanted = [name for name in files if is_an_extra(name)]
    configs = [name for name in (*wanted, _CONFIG) if name.endswith(_CONFIG) and name in files]
    code = [name for config in configs for name in files_named_by(read_json(files[config]))]
    for name in code:  # which grows by what each file imports
        if name in files and name not in wanted:
            wanted.append(name)
            imports = _RELATIVE_IMPORT.findall(read_small(files[name]).decode(errors="replace"))
            code += [f"{module or imported}.py" for module, imported in imports]
    return {name: files[name] for name in wanted}


def files_named_by(config: Mapping[str, object]) -> list[str]:
    """Those with the classes of its `auto_map`."""
    classes = (_MODULE.fullmatch(name) for _, name in leaves(config.get("auto_map")) if isinstance(name, str))
    return sorted({f"{match[1]}.py" for match in classes if match})
