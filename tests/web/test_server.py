import http.client
import re
from urllib.parse import urlsplit


def test_the_command_serves_only_its_token_and_its_host_names(make_fleet):
    fleet = make_fleet()
    web = fleet.start("web", "tenancy", "web", "--port", 0, "--read-only", "--allow-host", "Ops.example")
    web.wait_for_log("token=")
    url = urlsplit(re.search(r"http://\S+", web.log())[0])
    assert url.hostname == "127.0.0.1"

    def ask(path, method="GET", **headers):
        connection = http.client.HTTPConnection(url.netloc)
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        connection.close()
        return response

    assert [ask(path).status for path in ("/", "/?token=", "/?token=%C3%A9")] == [403] * 3
    assert ask(f"/?{url.query}", Host="other.example").status == 400
    opened = ask(f"/?{url.query}")
    assert (opened.status, opened.headers["Location"]) == (303, "/")
    cookie, _, flags = opened.headers["Set-Cookie"].partition(";")
    assert "HttpOnly" in flags
    statuses = [ask("/", Cookie=cookie, Host=host).status for host in (url.netloc, "ops.example:1", "other.example")]
    assert statuses == [200, 200, 400]
    assert ask("/", Cookie=cookie[:-1]).status == 403
    assert ask("/do/pause?tenant=acme", "POST", Cookie=cookie, Origin=f"http://{url.netloc}").status == 403
    taken = fleet.cli("tenancy", "web", "--port", url.port)
    assert (taken.returncode, "Cannot listen" in taken.stderr) == (1, True)
