/* SPDX-License-Identifier: Apache-2.0 */
/* Finds a CSV file's header, and turns the cells that libcsv splits off into JSON values. */
#include "src/trace/csv_rows.h"

#include <csv.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "src/trace/error.h"
#include "src/trace/fields.h"
#include "src/trace/text.h"

#define DELIMITERS ",;\t|"
#define DIGITS     "0123456789"

enum {
    MAX_MIB = 8,
    MAX_COLUMNS = 1024,
    MAX_HEADER_LINE = 20
};

struct column {
    const char *key; /* NULL if the column is ignored */
    enum field field;
};

struct csv_rows {
    struct text *text;
    struct csv_parser parser;
    struct column columns[MAX_COLUMNS];
    size_t n_columns; /* up to the last that has a name */

    /* The row that is being parsed. */
    json_object *row;
    size_t n_cells;
    size_t n_filled; /* the cells up to the last that is not empty */
    bool repeats_header;
    bool is_complete;
    bool lacks_memory;

    size_t line_bytes;
    char line[(size_t)MAX_MIB << 20];
};

static void take_name(void *cell, size_t bytes, void *context)
{
    struct csv_rows *rows = context;

    if (rows->n_cells < MAX_COLUMNS) {
        struct column *column = &rows->columns[rows->n_cells];

        column->key = key_of_column(cell, &column->field);
    }
    rows->n_cells++;
    rows->n_columns = bytes ? rows->n_cells : rows->n_columns;
}

/* A list as pandas writes it, "[1, 2, 3]", or with only spaces between its items. */
static json_object *list_value(char *cell)
{
    json_object *list = json_object_new_array();

    for (const char *item; list && (item = strsep(&cell, "[]'\",; "));) {
        if (!*item)
            continue;

        json_object *value = json_object_new_string(item);
        if (!value || json_object_array_add(list, value)) {
            json_object_put(value);
            json_object_put(list);
            return NULL;
        }
    }
    return list;
}

/*
 * A number may have a decimal comma. But 1,000 and 1.000 can be a thousand or one, so where that is
 * open the cell stays text, and its reader refuses it.
 */
static json_object *number_value(char *cell, bool is_length)
{
    size_t n_leading = strspn(cell, DIGITS);
    char *mark = cell + n_leading;
    bool may_be_grouped = (*mark == ',' || (*mark == '.' && is_length)) && n_leading <= 3 &&
                          *cell != '0' && strspn(mark + 1, DIGITS) == 3 && !strpbrk(mark, "eE");
    char *end;

    if (may_be_grouped || cell[strspn(cell, DIGITS "+-.,eE")])
        return json_object_new_string(cell);

    char written = *mark;
    if (written == ',')
        *mark = '.';

    double number = strtod(cell, &end);
    *mark = written;
    return *end ? json_object_new_string(cell) : json_object_new_double_s(number, cell);
}

static json_object *cell_value(char *cell, enum field field)
{
    switch (field) {
    case FIELD_INPUT_LENGTH:
    case FIELD_OUTPUT_LENGTH:
        return number_value(cell, true);
    case FIELD_TIMESTAMP:
    case FIELD_DELAY:
        return number_value(cell, false);
    case FIELD_SESSION:
    case FIELD_CHAT:
    case FIELD_PARENT_CHAT:
        return json_object_new_string(cell);
    default:
        return list_value(cell);
    }
}

/* What R, pandas and databases write for a missing value. */
static bool is_missing(const char *cell)
{
    static const char *const words[] = {"", "NA", "N/A", "#N/A", "NaN", "None", "null", "\\N"};

    for (size_t i = 0; i < sizeof(words) / sizeof(*words); i++)
        if (strcasecmp(cell, words[i]) == 0)
            return true;
    return false;
}

static void take_cell(void *cell, size_t bytes, void *context)
{
    struct csv_rows *rows = context;
    size_t index = rows->n_cells++;
    enum field field;

    rows->n_filled = bytes ? rows->n_cells : rows->n_filled;
    if (index >= rows->n_columns || !rows->columns[index].key || is_missing(cell))
        return;

    const struct column *column = &rows->columns[index];
    json_object *value = cell_value(cell, column->field);
    if (column->field == FIELD_INPUT_LENGTH && json_object_is_type(value, json_type_string))
        rows->repeats_header = key_of_column(cell, &field) == column->key;
    if (!value || json_object_object_add(rows->row, column->key, value)) {
        json_object_put(value);
        rows->lacks_memory = true;
    }
}

static void end_row(int terminator, void *context)
{
    (void)terminator;
    ((struct csv_rows *)context)->is_complete = true;
}

/* Read one line with its end. `room` is what the limit leaves of the row. */
static enum kvshm_status read_line(struct csv_rows *rows, size_t room)
{
    int byte = 0;

    rows->line_bytes = 0;
    while (byte != '\n' && byte != '\r' && (byte = text_peek(rows->text)) != EOF) {
        if (!byte)
            return ROW_FAIL(rows->text,
                            "this is not UTF-8 text; unpack an archive, and export a spreadsheet "
                            "or a Parquet file as CSV");
        if (rows->line_bytes == room)
            return ROW_FAIL(rows->text, "the row is longer than the limit, %d MiB", MAX_MIB);
        rows->line[rows->line_bytes++] = (char)byte;
        text_advance(rows->text, 1);
    }
    return rows->text->has_failed ? KVSHM_INVALID : KVSHM_OK;
}

/* Whether the line, split at this delimiter, has a column that every request needs. */
static bool parse_header(struct csv_rows *rows, char delimiter)
{
    rows->n_cells = rows->n_columns = 0;
    csv_set_delim(&rows->parser, (unsigned char)delimiter);
    csv_parse(&rows->parser, rows->line, rows->line_bytes, take_name, NULL, rows);
    csv_fini(&rows->parser, take_name, NULL, rows);
    for (size_t i = 0; i < rows->n_columns && i < MAX_COLUMNS; i++)
        if (rows->columns[i].key && (rows->columns[i].field == FIELD_INPUT_LENGTH ||
                                     rows->columns[i].field == FIELD_TOKENS))
            return true;
    return false;
}

static enum kvshm_status check_columns(struct csv_rows *rows)
{
    if (rows->n_columns > MAX_COLUMNS)
        return ROW_FAIL(rows->text, "the header has more columns than the limit, %d", MAX_COLUMNS);
    for (size_t i = 0; i < rows->n_columns; i++)
        for (size_t j = 0; rows->columns[i].key && j < i; j++)
            if (rows->columns[i].key == rows->columns[j].key)
                return ROW_FAIL(rows->text, "the header has %s twice", rows->columns[i].key);
    csv_set_opts(&rows->parser, CSV_APPEND_NULL | CSV_STRICT | CSV_STRICT_FINI);
    return KVSHM_OK;
}

enum kvshm_status csv_rows_open(struct text *text, struct csv_rows **rows)
{
    struct csv_rows *made = *rows = calloc(1, sizeof(*made));
    uint64_t first_line = text->row_line;

    if (!made)
        return TRACE_FAIL(text->error, KVSHM_NO_MEMORY, "out of memory");
    made->text = text;
    csv_init(&made->parser, CSV_APPEND_NULL);
    csv_set_blk_size(&made->parser, 1 << 16);
    while (text->line < first_line + MAX_HEADER_LINE && text_peek(text) != EOF) {
        text->row_line = text->line;
        if (read_line(made, sizeof(made->line)))
            return KVSHM_INVALID;
        for (const char *delimiter = DELIMITERS; *delimiter; delimiter++)
            if (parse_header(made, *delimiter))
                return check_columns(made);
    }
    text->row_line = first_line;
    return ROW_FAIL(text, "expected a JSON object, or a CSV header with a column such as "
                          "input_length, ContextTokens or Request tokens");
}

/* Fill rows->row. A quoted cell can span lines. At the end of the file, n_cells stays zero. */
static enum kvshm_status parse_row(struct csv_rows *rows)
{
    struct text *text = rows->text;
    size_t room = sizeof(rows->line);

    rows->n_cells = rows->n_filled = 0;
    rows->repeats_header = rows->is_complete = false;
    while (!rows->is_complete) {
        if (room == sizeof(rows->line))
            text->row_line = text->line;
        if (read_line(rows, room))
            return KVSHM_INVALID;
        if (!rows->line_bytes)
            return csv_fini(&rows->parser, take_cell, end_row, rows)
                       ? ROW_FAIL(text, "a quoted cell has no closing quote")
                       : KVSHM_OK;
        if (room < sizeof(rows->line) || (*rows->line != '\n' && *rows->line != '\r'))
            room -= rows->line_bytes;
        if (csv_parse(&rows->parser, rows->line, rows->line_bytes, take_cell, end_row, rows) <
            rows->line_bytes) {
            if (csv_error(&rows->parser) == CSV_EPARSE)
                return ROW_FAIL(
                    text,
                    "a quote is out of place; inside a cell, write it twice and quote the cell");
            rows->lacks_memory = true;
            break;
        }
    }
    return KVSHM_OK;
}

enum kvshm_status csv_rows_next(struct csv_rows *rows, json_object **row)
{
    enum kvshm_status status;

    *row = NULL;
    do {
        json_object_put(rows->row);
        rows->row = json_object_new_object();
        status = rows->row ? parse_row(rows) : KVSHM_OK;
        if (!rows->row || rows->lacks_memory)
            return TRACE_FAIL(rows->text->error, KVSHM_NO_MEMORY, "out of memory");
    } while (!status && rows->n_cells && (!rows->n_filled || rows->repeats_header));

    if (status || !rows->n_cells)
        return status;
    if (rows->n_cells < rows->n_columns || rows->n_filled > rows->n_columns)
        return ROW_FAIL(rows->text, "the row has %zu cells, but the header has %zu", rows->n_cells,
                        rows->n_columns);
    *row = json_object_get(rows->row);
    return KVSHM_OK;
}

void csv_rows_close(struct csv_rows *rows)
{
    if (!rows)
        return;
    json_object_put(rows->row);
    csv_free(&rows->parser);
    free(rows);
}
