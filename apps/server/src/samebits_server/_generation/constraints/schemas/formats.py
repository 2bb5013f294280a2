"""The values of `format` that are enforced, as regexes. Any other format is only a note to the model."""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_SECONDS = r"[0-9]+(\.[0-9]+)?S"
_DURATION_TIME = f"T([0-9]+H([0-9]+M)?({_SECONDS})?|[0-9]+M({_SECONDS})?|{_SECONDS})"
_DURATION_DATE = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[0-9A-Za-z]([0-9A-Za-z-]{0,61}[0-9A-Za-z])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_MAIL_WORD = "[0-9A-Za-z!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEXTET = f"{_HEX}{{1,4}}"
_URI_TEXT = rf"([0-9A-Za-z._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _ipv6() -> str:
    """Eight groups, or fewer around `::`. An IPv4 address may stand for the last two."""
    forms = [f"({_HEXTET}:){{6}}({_HEXTET}:{_HEXTET}|{_IPV4})"]
    for left in range(8):
        endings = [f"({_HEXTET}:){{0,{6 - left}}}{_HEXTET}"] if left < 7 else []
        endings += [f"({_HEXTET}:){{0,{5 - left}}}{_IPV4}"] if left < 6 else []
        forms.append(f"{':'.join([_HEXTET] * left)}::({'|'.join(endings)})?")
    return "|".join(forms)


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DURATION_DATE}({_DURATION_TIME})?|{_DURATION_TIME}|[0-9]+W)",
    "email": rf"{_MAIL_WORD}(\.{_MAIL_WORD})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][0-9A-Za-z+.-]*:(//\[[0-9a-fA-F:.]+\])?{_URI_TEXT}(#{_URI_TEXT})?",
}
