"""PyInstaller finds the hook in this folder through the entry point `pyinstaller40`."""


def hook_folders() -> list[str]:
    return list(__path__)
