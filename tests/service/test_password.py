import stat

from fusebench import secrets
from fusebench.service.hosting import password


def test_the_password_lasts_is_masked_and_only_its_owner_can_read_it():
    auth = password.home_auth()
    password.write_login_file("http://127.0.0.1:4200", auth)
    assert password.home_auth() == auth
    assert secrets.mask(auth) == "fusebench:***"
    for path in (password.password_file(), password.login_file()):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_password_that_others_could_read_is_replaced():
    exposed = password.home_auth()
    password.password_file().chmod(0o644)
    assert password.home_auth() != exposed


def test_the_password_goes_only_to_this_homes_running_server():
    auth = password.home_auth()
    with password.offered_at(4200):
        addresses = ("127.0.0.1:4200", "localhost:4200", "127.0.0.1:4201", "other.invalid:4200")
        assert [password.auth_for(f"http://{address}/api") for address in addresses] == [
            auth,
            auth,
            None,
            None,
        ]
    assert password.auth_for("http://127.0.0.1:4200/api") is None
