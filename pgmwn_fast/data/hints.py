"""Lists the words in an unknown column name that say what the column holds."""

import re
import unicodedata


def _words(name: str) -> str:
    """Spells `productDisplayName` and `Nº_artículo2` as small words with no accents."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\D)(?=\d)", " ", name[:200])
    signs = unicodedata.normalize("NFKD", spaced).casefold().replace("ı", "i")
    return re.sub(r"[^\w*]+|_", " ", "".join(sign for sign in signs if not unicodedata.combining(sign)))


class Hint:
    """A set of words. A star stands for the rest of a word, on the side where it is."""

    def __init__(self, words: str) -> None:
        patterns = (
            rf"\b{word}\b".replace(r"\b*", "").replace(r"*\b", "") for word in map(_words, words.split())
        )
        self._pattern = re.compile("|".join(patterns))

    def is_in(self, name: str) -> bool:
        return bool(self._pattern.search(_words(name)))


TITLE = Hint(
    """*title* *name titel* titre titulo titolo tytul nom nome nombre *naam *namn *navn nazw* nazev naziv
    denumire megnevezes *bezeichnung designa* denomina* libelle intitule headline adi ad ismi baslik
    наимен* назван* назва заголов* товар номенклатура ονομα* τιτλος *名* *标题* *標題* *タイトル* *명
    *제목* nama ten *ชื่อ* *اسم* نام عنوان שם"""
)
PRODUCT = Hint(
    """product* prod item article artikel articulo articolo artigo produ* urun towar zbozi termek barang
    sentence query utterance question"""
)
DESCRIPTION = Hint(
    """*desc* beschreibung omschrijving opis popis описан* aciklama* deskripsi *描述* *説明* *설명* *text*
    summary content body detail* about"""
)
CATEGORY = Hint(
    """*categ* *kategor* *категор* *κατηγορ* cat cats subcat breadcrumb* taxonom* *warengruppe*
    *productgroep* rubro rubrik* rubriek рубрик* *分类* *分類* *类目* *類目* *类别* *類別* *品类*
    *カテゴリ* *카테고리* *분류* *หมวด* *تصنيف* *فئة* دسته* קטגור*"""
)
GROUP = Hint(
    """*type typ tipo* tip tipi tur turu тип вид *group *gruppe grup* groupe *groep skupina групп*
    подгрупп* раздел* подраздел* depart* dept abteilung reparto rayon reyon aisle shelf *class clase classe
    classif* clasif* famil* famille famiglia subfamil* collection* coleccion colecao section seccion secao
    segment* division genre linea linha jenis loai nhom hierarchy level path node label* target intent
    topic *类型* *大类* *中类* *小类* *ジャンル* *種類* *قسم* نوع"""
)
CODE = Hint(
    """id ids code* cod codigo codice kod* no nr num* index key sku ean код артикул *编码* *编号* *番号*
    *コード* *코드*"""
)
OTHER = Hint(
    """brand* marca marque marka mark* merk* hersteller manufactur* fabri* producent maker proveedor
    fornecedor fournisseur lieferant author* publisher artist user* customer client* reviewer бренд*
    производител* марка поставщик *品牌* *ブランド* *メーカー* *브랜드* colo* cor couleur farbe kleur renk
    цвет *色* size* talla tamanho taille taglia grosse beden размер material* mater* fabric pattern style
    weight peso poids gewicht вес unit* uom unidad* einheit birim ед* *单位* *単位* pack* variant* option*
    attribute* gender sex* genero cinsiyet age season* usage condition* status estado etat stato durum*
    статус availab* dispon* stock* estoque stok* налич* invent* visib* publish* activ* ativo enabled
    featured country origin* pais pays land страна city region state location warehouse locale lang*
    currency moneda moeda devise валюта price* prix preis* prec* prezzo cena fiyat* цена *价* *価* cost*
    discount* sale offer promo* tax vat iva shipping delivery payment rating* review* score count date*
    time* created updated year month day url* link* href image* img photo* foto* imag* file* handle seo
    meta tag* keyword* note* comment* email phone address split"""
)
"""What is neither a title nor a category, although its values may look like one."""
SOURCE = Hint("seller merchant shop store tienda loja retailer site source *店* vendor supplier slug")
"""Likewise, but for names such as `Store category`."""
