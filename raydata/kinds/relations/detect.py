"""How `raydata init` recognises triples."""

from raydata.formats.columns import TEXT, is_list
from raydata.kinds.detection import KEEP_IDS, Evidence, Line, Preview, Proposal, Starter
from raydata.records.roles import USUAL_NAMES


class RelationStarter(Starter):
    def from_rows(self, preview: Preview) -> Proposal | None:
        types = [column.type for column in preview.columns.values()]
        if len(types) != 3 or any(map(is_list, types)):
            return None
        named = preview.named([*USUAL_NAMES["relation"], "relation_id"])
        if not named and (preview.has_header or types[1] != TEXT):
            return None
        lines = [Line("triples", preview.path, "head, relation, tail")]
        if not preview.has_splits:
            lines.append(Line("ratios", [0.8, 0.1, 0.1], "train, val and test"))
        lines.append(KEEP_IDS)
        lines.append(Line("num_negatives", 1, "for each positive"))
        return Proposal(Evidence.LAYOUT, lines + preview.text_lines)
