"""Using the dashboard without a browser."""

import re
from html import unescape

from tests.support.process import REPOSITORY

TOKEN = "a-token-for-the-tests"


def example(framework):
    manual = (REPOSITORY / "docs/dashboard.md").read_text(encoding="utf-8")
    return re.search(rf"```python\n(from {framework}.*?)```", manual, re.DOTALL)[1]


def csrf_field(html):
    return dict(re.findall(r'name="(\w*csrf\w*)" value="(\w+)"', html))


def act(client, page, action, **form):
    return client.post(
        f"{page}/{action}", data=csrf_field(client.get(page).text) | form, follow_redirects=True
    )


def words(response):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def keys_of_rows(response):
    return re.findall(r'<tr data-key="([^"]*)"', response.text)


def next_page(response):
    found = re.search(r'rel="next" href="([^"]*)"', response.text)
    return found and unescape(found[1])
