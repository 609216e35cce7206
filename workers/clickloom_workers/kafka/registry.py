"""Writers' schemas, from a Confluent schema registry."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from clickloom_models.errors import ClickloomError
from clickloom_workers.kafka.client import dotted
from clickloom_workers.kafka.secrets import Secrets

try:
    from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
    from confluent_kafka.schema_registry.error import SchemaRegistryError
except ImportError as error:
    raise ClickloomError(
        f"This needs the registry extra ({error}). Run: pip install 'clickloom[registry]'"
    ) from error

_NO_SUCH_SCHEMA = 40403
_DEFAULTS = {"timeout": 5, "max.retries": 0}  # the reader tries again, and can be stopped meanwhile


class Registry:
    """Raises ConnectionError in an outage, and LookupError for an id that it does not know."""

    def __init__(self, table: dict[str, Any]) -> None:
        config = _DEFAULTS | dotted(table)
        # The HTTP library logs its URLs, so credentials are moved out of them.
        urls = []
        for url in str(config.get("url", "")).split(","):
            scheme, slashes, rest = url.rpartition("://")
            user_info, _, address = rest.rpartition("@")
            urls.append(scheme + slashes + address)
            if user_info:
                config["basic.auth.user.info"] = unquote(user_info)
        config["url"], self._secrets = ",".join(urls), Secrets(config)
        try:
            self._client = SchemaRegistryClient(config | {"timeout": float(str(config["timeout"]))})
        except (ValueError, TypeError, OSError) as error:
            cause = self._secrets.hidden_in(str(error))
            raise ClickloomError(f"kafka.schema_registry was refused: {cause}.") from None

    def schema(self, schema_id: int | str) -> tuple[Schema, dict[str, Schema]]:
        """The schema, and those that it references, by name and in dependency order."""
        by_id = (
            self._client.get_schema
            if isinstance(schema_id, int)
            else self._client.get_schema_by_guid
        )
        schema, form = self._ask(by_id, schema_id), None
        if schema.schema_type == "PROTOBUF":  # as a descriptor, which needs no compiler
            self._client.clear_caches()
            schema = self._ask(by_id, schema_id, fmt=(form := "serialized"))
        imported: dict[str, Schema] = {}

        def follow(referrer: Schema) -> None:
            for each in referrer.references or ():
                if each.name not in imported:
                    get = self._client.get_version
                    found = self._ask(get, each.subject, each.version, True, form).schema
                    follow(found)
                    imported[each.name or ""] = found

        follow(schema)
        return schema, imported

    def _ask[Answer](self, request: Callable[..., Answer], *arguments: Any, **named: Any) -> Answer:
        try:
            return request(*arguments, **named)
        except Exception as error:  # whatever else went wrong, it was not the message's fault
            cause = self._secrets.hidden_in(str(error) or type(error).__name__)
            answered = isinstance(error, SchemaRegistryError)
            if answered and getattr(error, "error_code", None) == _NO_SUCH_SCHEMA:
                raise LookupError("the registry has no such schema") from None
            if getattr(error, "http_status_code", 0) in (401, 403) or "CERTIFICATE" in cause:
                raise ClickloomError(
                    f"Cannot use the schema registry: {cause}. Check the credentials and "
                    "ssl.ca.location in kafka.schema_registry."
                ) from None
            raise ConnectionError(cause) from None
