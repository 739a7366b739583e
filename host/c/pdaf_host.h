/* A host for pdaf's native protocol: framing, retries and events. docs/protocol.md has the
 * requests. C99, with no allocation, no global state, no clock and no I/O of its own.
 *
 * Feed it the received bytes with pdaf_receive_bytes(), and call pdaf_poll() at least every few
 * milliseconds. One request is outstanding at a time. Use one pdaf_host from one context only. */
#ifndef PDAF_HOST_H
#define PDAF_HOST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PDAF_MAX_LINE_BYTES 256
#define PDAF_MAX_UPLOAD_CHUNK_BYTES 162
/* Timeouts of one attempt at 115200 baud. Add the time on the wire for a slower link. */
#define PDAF_TIMEOUT_MS 150u
#define PDAF_DEFERRED_TIMEOUT_MS 5000u

typedef enum {
    PDAF_IDLE,    /* no request has been sent */
    PDAF_PENDING, /* waiting for the reply */
    PDAF_OK,      /* the reply is OK */
    PDAF_REFUSED, /* the reply is ERR */
    PDAF_TIMEOUT, /* max_attempts timeouts passed: the link is down */
    PDAF_INVALID  /* not sent: the text does not fit a line, or a request is pending */
} pdaf_result;

typedef struct {
    /* Transmit `count` bytes. Required. */
    void (*write_bytes)(void *context, const char *bytes, size_t count);
    /* Optional. `text` follows "EVT ", for example "STATE state=focused ...", and is valid until
     * the callback returns. After "READY" the daemon has restarted: send ID and SUBSCRIBE. */
    void (*handle_event)(void *context, const char *text);
    void *context;
} pdaf_callbacks;

typedef struct {
    /* Public. */
    uint8_t max_attempts;   /* 5 after pdaf_init() */
    uint32_t retry_count;   /* retransmissions */
    uint32_t damaged_count; /* damaged lines; one may have been an event, so ask for STATUS */
    /* Private. */
    pdaf_callbacks callbacks;
    pdaf_result result;
    uint32_t sent_ms, timeout_ms;
    uint16_t sequence, request_length, line_length;
    uint8_t timeout_count, early_retry_count;
    bool is_in_line, is_retry_due;
    char request[PDAF_MAX_LINE_BYTES], line[PDAF_MAX_LINE_BYTES], reply[PDAF_MAX_LINE_BYTES];
} pdaf_host;

/* Make ID the first request afterwards: it clears the daemon's cache of sequence numbers. */
void pdaf_init(pdaf_host *host, pdaf_callbacks callbacks);

/* Send `text`, such as "MODE auto". `now_ms` is any millisecond counter, and may wrap.
 * Returns PDAF_PENDING or PDAF_INVALID. */
pdaf_result pdaf_send_request(pdaf_host *host, const char *text, uint32_t timeout_ms,
                              uint32_t now_ms);

/* Send "UPLOAD data" with 1 to PDAF_MAX_UPLOAD_CHUNK_BYTES bytes. Returns as above. */
pdaf_result pdaf_send_upload_chunk(pdaf_host *host, uint32_t offset, const uint8_t *bytes,
                                   size_t count, uint32_t timeout_ms, uint32_t now_ms);

/* Process received bytes, split in any way. Calls handle_event for each event. */
void pdaf_receive_bytes(pdaf_host *host, const char *bytes, size_t count);

/* Retransmit if that is due, and return the state of the latest request. */
pdaf_result pdaf_poll(pdaf_host *host, uint32_t now_ms);

/* The text after "OK " or "ERR ", valid until the next request. An error starts with its code. */
const char *pdaf_get_reply(const pdaf_host *host);

/* Copy the value of `key` in a reply or event. False if it is absent or needs over `size` bytes. */
bool pdaf_get_text(const char *text, const char *key, char *value, size_t size);

/* Read a value such as lens=525 or frame=4000000000. False if it is absent or unknown ("-"). */
bool pdaf_get_unsigned(const char *text, const char *key, uint32_t *value);

/* Read item `index` of a list of real numbers, in thousandths: dioptres=-2.500 gives -2500. */
bool pdaf_get_thousandths(const char *text, const char *key, unsigned index, int32_t *value);

/* The CRC-32 for "UPLOAD begin". Start with crc = 0, and pass the result on to the next block. */
uint32_t pdaf_update_crc32(uint32_t crc, const uint8_t *bytes, size_t count);

#ifdef __cplusplus
}
#endif

#endif
