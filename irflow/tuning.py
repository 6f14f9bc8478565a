def fingerprint() -> str:
    return ""
