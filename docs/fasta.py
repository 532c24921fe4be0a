"""DNA in FASTA files. A header such as `>name family=a split=test` gives a record's labels."""

from cpc.kit import Recording, Tokens, hookimpl, read_text


class Fasta(Tokens):
    suffixes = frozenset({".fa", ".fasta", ".fna", ".fa.gz", ".fasta.gz", ".fna.gz"})
    vocabulary: tuple[str, ...] = ("A", "C", "G", "T")
    """The bases. Any other letter, such as N, is an unknown token."""

    def load(self, path):
        for record in f"\n{read_text(path)}".split("\n>")[1:]:
            header, _, lines = record.partition("\n")
            name, *fields = header.split() or [""]
            labels = dict(field.split("=", 1) for field in fields if "=" in field)
            yield Recording("".join(lines.split()).upper(), name=name, labels=labels)


@hookimpl
def register_modalities(register):
    register("fasta", Fasta)
