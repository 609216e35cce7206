"""The [input] table: how the user's records are read."""

from typing import Annotated

from msgspec import Meta, field

from clickloom_featurestore.section import Section


class InputSettings(Section):
    fields: Annotated[
        dict[str, str], Meta(description='Our field name to yours, as in ad_id = "item.sku"')
    ] = field(default_factory=dict)
