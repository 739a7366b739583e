#include "pdaf_host.h"

#include <string.h>

#define CHECK_BYTES 5u /* "*ABCD" */
#define MAX_PREFIX_BYTES 7u /* "$65535 " */
#define MAX_TEXT_BYTES (PDAF_MAX_LINE_BYTES - MAX_PREFIX_BYTES - CHECK_BYTES - 1u)
/* Retries that damage prompts do not count as attempts, but must not answer noise for ever. */
#define MAX_EARLY_RETRIES 200u

static const char HEX_DIGITS[] = "0123456789ABCDEF";
static const char BASE64_DIGITS[] =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

/* Writes "*" and the CRC-16/CCITT-FALSE of `bytes`. */
static void format_check(char check[CHECK_BYTES], const char *bytes, size_t count) {
    uint32_t crc = 0xFFFFu;
    while (count--) {
        crc ^= (uint32_t)(uint8_t)*bytes++ << 8;
        for (int bit = 0; bit < 8; bit++) crc = crc & 0x8000u ? (crc << 1) ^ 0x1021u : crc << 1;
    }
    check[0] = '*';
    for (unsigned i = 0; i < 4; i++) check[1 + i] = HEX_DIGITS[(crc >> (12 - 4 * i)) & 0xFu];
}

/* Writes `value` and a space, and returns the end. */
static char *format_unsigned(char *output, uint32_t value) {
    uint32_t divisor = 1;
    while (value / divisor >= 10) divisor *= 10;
    for (; divisor; divisor /= 10) *output++ = HEX_DIGITS[value / divisor % 10];
    *output++ = ' ';
    return output;
}

/* Returns the end of the digits, or NULL if there are none or they overflow. */
static const char *parse_unsigned(const char *text, uint32_t *value) {
    const char *start = text;
    for (*value = 0; *text >= '0' && *text <= '9'; text++) {
        uint32_t digit = (uint32_t)(*text - '0');
        if (*value > (UINT32_MAX - digit) / 10) return NULL;
        *value = *value * 10 + digit;
    }
    return text == start ? NULL : text;
}

/* Returns what follows `word` and one space, or NULL if `text` starts with another word. */
static const char *skip_word(const char *text, const char *word) {
    size_t length = strlen(word);
    if (strncmp(text, word, length) != 0) return NULL;
    if (text[length] == '\0') return text + length;
    return text[length] == ' ' ? text + length + 1 : NULL;
}

static void transmit_request(pdaf_host *host, uint32_t now_ms) {
    host->sent_ms = now_ms;
    host->is_retry_due = false;
    host->callbacks.write_bytes(host->callbacks.context, host->request, host->request_length);
}

/* Frames the text that the caller has written, from host->request[1] to `end`. */
static pdaf_result start_request(pdaf_host *host, char *end, uint32_t timeout_ms, uint32_t now_ms) {
    format_check(end, host->request + 1, (size_t)(end - host->request) - 1);
    end[CHECK_BYTES] = '\n';
    host->request_length = (uint16_t)((size_t)(end - host->request) + CHECK_BYTES + 1);
    host->timeout_ms = timeout_ms;
    host->timeout_count = host->early_retry_count = 0;
    host->reply[0] = '\0';
    host->result = PDAF_PENDING;
    transmit_request(host, now_ms);
    return PDAF_PENDING;
}

static char *format_prefix(pdaf_host *host) {
    host->sequence = (uint16_t)(host->sequence % 65535u + 1u);
    host->request[0] = '$';
    return format_unsigned(host->request + 1, host->sequence);
}

void pdaf_init(pdaf_host *host, pdaf_callbacks callbacks) {
    memset(host, 0, sizeof *host);
    host->callbacks = callbacks;
    host->max_attempts = 5;
}

pdaf_result pdaf_send_request(pdaf_host *host, const char *text, uint32_t timeout_ms,
                              uint32_t now_ms) {
    size_t length = strlen(text);
    if (host->result == PDAF_PENDING || length == 0 || length > MAX_TEXT_BYTES) return PDAF_INVALID;
    for (size_t i = 0; i < length; i++) {
        if (text[i] < ' ' || text[i] > '~' || text[i] == '$' || text[i] == '*') return PDAF_INVALID;
    }
    char *output = format_prefix(host);
    memcpy(output, text, length);
    return start_request(host, output + length, timeout_ms, now_ms);
}

pdaf_result pdaf_send_upload_chunk(pdaf_host *host, uint32_t offset, const uint8_t *bytes,
                                   size_t count, uint32_t timeout_ms, uint32_t now_ms) {
    static const char VERB[] = "UPLOAD data ";
    if (host->result == PDAF_PENDING || count == 0 || count > PDAF_MAX_UPLOAD_CHUNK_BYTES) {
        return PDAF_INVALID;
    }
    char *output = format_prefix(host);
    memcpy(output, VERB, sizeof VERB - 1);
    output = format_unsigned(output + sizeof VERB - 1, offset);
    for (size_t i = 0; i < count; i += 3) {
        uint32_t group = 0;
        for (size_t j = 0; j < 3; j++) group = group << 8 | (i + j < count ? bytes[i + j] : 0u);
        for (size_t j = 0; j < 4; j++) {
            *output++ = i + j <= count ? BASE64_DIGITS[(group >> (18 - 6 * j)) & 0x3Fu] : '=';
        }
    }
    return start_request(host, output, timeout_ms, now_ms);
}

static void note_damage(pdaf_host *host) {
    host->damaged_count++;
    host->is_retry_due = true;
}

static void handle_line(pdaf_host *host) {
    char check[CHECK_BYTES];
    uint32_t sequence = 0;
    const char *text = NULL, *rest;
    if (host->line_length > CHECK_BYTES) {
        size_t length = host->line_length - CHECK_BYTES;
        format_check(check, host->line, length);
        if (memcmp(check, host->line + length, CHECK_BYTES) == 0) {
            host->line[length] = '\0';
            text = parse_unsigned(host->line, &sequence);
        }
    }
    if (!text || *text++ != ' ') {
        note_damage(host);
    } else if (sequence == 0) {
        if ((rest = skip_word(text, "EVT")) && host->callbacks.handle_event) {
            host->callbacks.handle_event(host->callbacks.context, rest);
        } else if (skip_word(text, "ERR FRAME")) {
            host->is_retry_due = true;
        }
    } else if (sequence == host->sequence && host->result == PDAF_PENDING) {
        const char *accepted = skip_word(text, "OK");
        if ((rest = accepted ? accepted : skip_word(text, "ERR"))) { /* otherwise our own echo */
            strcpy(host->reply, rest);
            host->result = accepted ? PDAF_OK : PDAF_REFUSED;
        }
    }
}

void pdaf_receive_bytes(pdaf_host *host, const char *bytes, size_t count) {
    for (; count; count--, bytes++) {
        if (*bytes == '$') {
            if (host->is_in_line) note_damage(host);
            host->is_in_line = true;
            host->line_length = 0;
        } else if (!host->is_in_line) {
            continue;
        } else if (*bytes == '\n' || *bytes == '\r') {
            host->is_in_line = false;
            handle_line(host);
        } else if (host->line_length < PDAF_MAX_LINE_BYTES - 2) {
            host->line[host->line_length++] = *bytes;
        } else {
            host->is_in_line = false;
            note_damage(host);
        }
    }
}

pdaf_result pdaf_poll(pdaf_host *host, uint32_t now_ms) {
    if (host->result != PDAF_PENDING) return host->result;
    if ((uint32_t)(now_ms - host->sent_ms) >= host->timeout_ms) {
        if (++host->timeout_count >= host->max_attempts) return host->result = PDAF_TIMEOUT;
    } else if (host->is_retry_due && host->early_retry_count < MAX_EARLY_RETRIES) {
        host->early_retry_count++;
    } else {
        return PDAF_PENDING;
    }
    host->retry_count++;
    transmit_request(host, now_ms);
    return host->result;
}

const char *pdaf_get_reply(const pdaf_host *host) { return host->reply; }

static const char *find_value(const char *text, const char *key) {
    size_t length = strlen(key);
    while (strncmp(text, key, length) != 0 || text[length] != '=') {
        if (!(text = strchr(text, ' '))) return NULL;
        text++;
    }
    return text + length + 1;
}

bool pdaf_get_text(const char *text, const char *key, char *value, size_t size) {
    if (!(text = find_value(text, key))) return false;
    size_t length = strcspn(text, " ");
    if (length >= size) return false;
    memcpy(value, text, length);
    value[length] = '\0';
    return true;
}

bool pdaf_get_unsigned(const char *text, const char *key, uint32_t *value) {
    uint32_t parsed;
    if (!(text = find_value(text, key)) || !(text = parse_unsigned(text, &parsed))) return false;
    if (*text != ' ' && *text != '\0') return false;
    *value = parsed;
    return true;
}

bool pdaf_get_thousandths(const char *text, const char *key, unsigned index, int32_t *value) {
    uint32_t whole, fraction = 0;
    if (!(text = find_value(text, key))) return false;
    for (; index; index--) {
        text += strcspn(text, ", ");
        if (*text++ != ',') return false;
    }
    bool is_negative = *text == '-';
    if (!(text = parse_unsigned(text + is_negative, &whole)) || whole > 2000000u) return false;
    if (*text == '.' && parse_unsigned(text + 1, &fraction) != text + 4) return false;
    int32_t magnitude = (int32_t)(whole * 1000u + fraction);
    *value = is_negative ? -magnitude : magnitude;
    return true;
}

uint32_t pdaf_update_crc32(uint32_t crc, const uint8_t *bytes, size_t count) {
    crc = ~crc;
    while (count--) {
        crc ^= *bytes++;
        for (int bit = 0; bit < 8; bit++) crc = crc & 1u ? (crc >> 1) ^ 0xEDB88320u : crc >> 1;
    }
    return ~crc;
}
