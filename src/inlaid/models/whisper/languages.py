"""The languages that Whisper has tokens for."""

from inlaid.errors import InputError

_PAIRS = """
af=afrikaans am=amharic ar=arabic as=assamese az=azerbaijani ba=bashkir be=belarusian bg=bulgarian
bn=bengali bo=tibetan br=breton bs=bosnian ca=catalan cs=czech cy=welsh da=danish de=german el=greek
en=english es=spanish et=estonian eu=basque fa=persian fi=finnish fo=faroese fr=french gl=galician
gu=gujarati ha=hausa haw=hawaiian he=hebrew hi=hindi hr=croatian ht=haitian_creole hu=hungarian
hy=armenian id=indonesian is=icelandic it=italian ja=japanese jw=javanese ka=georgian kk=kazakh
km=khmer kn=kannada ko=korean la=latin lb=luxembourgish ln=lingala lo=lao lt=lithuanian lv=latvian
mg=malagasy mi=maori mk=macedonian ml=malayalam mn=mongolian mr=marathi ms=malay mt=maltese
my=myanmar ne=nepali nl=dutch nn=nynorsk no=norwegian oc=occitan pa=punjabi pl=polish ps=pashto
pt=portuguese ro=romanian ru=russian sa=sanskrit sd=sindhi si=sinhala sk=slovak sl=slovenian
sn=shona so=somali sq=albanian sr=serbian su=sundanese sv=swedish sw=swahili ta=tamil te=telugu
tg=tajik th=thai tk=turkmen tl=tagalog tr=turkish tt=tatar uk=ukrainian ur=urdu uz=uzbek
vi=vietnamese yi=yiddish yo=yoruba yue=cantonese zh=chinese
"""
NAMES = dict(pair.replace("_", " ").split("=") for pair in _PAIRS.split())  # By code.
_CODES = {name: code for code, name in NAMES.items()} | {"jv": "jw", "nb": "no", "fil": "tl"}


def code_of(language: object) -> str:
    """From a code, a name in English, or a tag such as `pt-BR`."""
    given = str(language).strip().lower().replace("_", "-").partition("-")[0]
    if (code := _CODES.get(given, given)) not in NAMES:
        raise InputError(
            f"the language {language!r:.40} is not one of Whisper's; give a code such as 'en', or "
            "leave it out to have it detected"
        )
    return code
