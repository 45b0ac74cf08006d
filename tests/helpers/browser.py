"""Debian's headless Chromium, driven by what a user sees on the page."""

import contextlib
import os
import shutil

from selenium import webdriver
from selenium.common.exceptions import NoSuchElementException, StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from support import need, wait_until

DESKTOP, PHONE = (1440, 900), (360, 740)
_FLAGS = (
    "--headless=new",
    "--no-sandbox",  # It does not start as root otherwise.
    "--disable-dev-shm-usage",
    "--disable-gpu",
    # It resolves no name, and so reaches nothing but the servers on loopback.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
)


@contextlib.contextmanager
def chromium():
    program, driver_program = shutil.which("chromium"), shutil.which("chromedriver")
    need(program and driver_program, "chromium and chromium-driver are not installed")
    os.environ |= {"SE_OFFLINE": "true", "SE_AVOID_STATS": "true"}  # Given a driver, Selenium fetches none.
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in _FLAGS:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver_program)) as driver:
        yield Page(driver)


class Page:
    """Each look-up waits for the page, which draws itself again as the server changes."""

    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def open(self, server, place="", key=None):
        """In a tab that knows nothing but `key`."""
        self.driver.get(f"{server.url}/console/icon.svg")
        self.run("sessionStorage.clear(); localStorage.clear()")
        self.run("sessionStorage.setItem('haizen key', JSON.stringify(arguments[0]))", key)
        self.driver.get(f"{server.url}/#/{place}")
        self.find("h1")

    def go(self, place):
        self.run("location.hash = arguments[0]", f"#/{place}")

    def emulate(self, size=DESKTOP, scheme="light", scale=1):
        screen = {"width": size[0], "height": size[1], "deviceScaleFactor": scale, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def until(self, condition, seconds=30):
        def holds():
            with contextlib.suppress(NoSuchElementException, StaleElementReferenceException):
                return condition()

        try:
            return wait_until(holds, seconds, pause=0.1)  # Each look takes the CPU of three processes.
        except AssertionError:
            raise AssertionError(f"waited in vain, at:\n{self.text('body')}\n{self.errors()}") from None

    def find(self, selector):
        return self.until(lambda: self.driver.find_element(By.CSS_SELECTOR, selector))

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map(e => e.innerText)", selector)

    def text(self, selector="main"):
        return "\n".join(self.texts(selector))

    def sees(self, *texts, within="main", seconds=30):
        self.until(lambda: all(each in self.text(within) for each in texts), seconds)

    def rows(self):
        """Each table row's cells, by their column's title."""
        return self.run(
            "return [...document.querySelectorAll('tbody tr')].map(row =>"
            " Object.fromEntries([...row.cells].map(cell => [cell.dataset.title, cell.innerText])))"
        )

    def click(self, title):
        """In the dialog, if one is open."""
        is_named = f'[normalize-space()="{title}" or @aria-label="{title}"]'
        within = "//dialog" if self.texts("dialog[open]") else "//main"
        path = f"{within}//*[self::button or self::a or self::label or self::summary]{is_named}"
        self.until(lambda: self.driver.find_element(By.XPATH, path).click() or True)

    def confirm(self, title):
        self.find("dialog[open]")
        self.click(title)
        self.until(lambda: not self.texts("dialog"))

    def fill(self, **values):
        """By each control's name. A path chooses that file."""
        for name, value in values.items():
            control = self.find(f'[name="{name}"]')
            if control.tag_name == "select":
                Select(control).select_by_visible_text(value)
                continue
            if control.get_attribute("type") != "file":
                control.clear()
            control.send_keys(str(value))

    def press(self, *keys):
        webdriver.ActionChains(self.driver, duration=0).send_keys(*keys).perform()

    @property
    def focused(self):
        return self.driver.switch_to.active_element

    def clipboard(self):
        self.driver.execute_cdp_cmd("Browser.grantPermissions", {"permissions": ["clipboardReadWrite"]})
        return self.run("return navigator.clipboard.readText()")

    def errors(self):
        """Exceptions, and what the security policy blocked, since the last call."""
        return [each["message"] for each in self.driver.get_log("browser") if each["source"] != "network"]
