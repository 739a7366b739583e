"""How this bridge is wired. Edit before copying to the Pico."""

CHIP = "dw9714"  # dw9714, dw9807, dw9817 or ak7375
I2C_ADDRESS = 0x0C
CODE_RANGE = None  # (lowest, highest), to refuse codes that the lens must never get

I2C_BUS, SDA_PIN, SCL_PIN = 0, 4, 5
I2C_HZ = 400_000

UART = None  # None for USB; 0 for the UART on GP0 (TX) and GP1 (RX)
BAUD = 115_200
