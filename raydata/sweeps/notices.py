"""Tells people how a sweep ended."""

import logging
from collections.abc import Sequence

from raydata.core.errors import ConfigError
from raydata.core.io.secrets import expand, redact, scheme_of

log = logging.getLogger("raydata")
log.addHandler(logging.NullHandler())


class Notifier:
    """Checks its URLs at once, so that a typing error does not cost the one notice that matters."""

    def __init__(self, urls: Sequence[str]) -> None:
        self.urls = [expand(url, "notify") for url in urls]
        self._services = []
        if not urls:
            return
        try:
            import apprise
        except ImportError as error:
            raise ConfigError("`notify` needs Apprise. Install raydata[notify].") from error
        # Its messages quote URLs and the servers' replies.
        logging.getLogger("apprise").propagate = False
        for number, url in enumerate(self.urls, 1):
            service = apprise.Apprise()
            if not service.add(url):
                raise ConfigError(
                    f"Entry {number} of `notify` ({scheme_of(url)}) is not an Apprise URL. Fix it."
                )
            self._services.append(service)

    def send(self, title: str, body: str, failed: bool) -> list[dict[str, object]]:
        """Whether each URL took the notice. Nothing here fails the run."""
        title, body = redact([title, body], self.urls)
        log.log(logging.ERROR if failed else logging.INFO, "%s: %s", title, body)
        sent = []
        for url, service in zip(self.urls, self._services, strict=True):
            try:
                kind = "failure" if failed else "success"
                taken = bool(service.notify(body, title, kind, body_format="text"))
            except Exception:
                taken = False
            sent.append({"to": scheme_of(url), "sent": taken})
        return sent
