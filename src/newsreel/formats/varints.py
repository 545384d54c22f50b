"""Numbers of seven bits a byte, as Protobuf and Avro write them."""


def varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return b"%s%c" % (digits, number)


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """A size of up to five bytes, and where it ends. Raises ValueError."""
    number = 0
    for count, byte in enumerate(data[at : at + 5]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    raise ValueError("a size in it has no end")
