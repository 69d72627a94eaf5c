package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf16"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/leaselock/leaselock"
)

// These are what -o json prints.
type (
	leaseList struct {
		Items []lease `json:"items"`
	}
	lease struct {
		Namespace string            `json:"namespace"`
		Name      string            `json:"name"`
		Labels    map[string]string `json:"labels,omitempty"`
		Holds     []hold            `json:"holds"`
		Waiters   []string          `json:"waiters"`
	}
	hold struct {
		Holder   string    `json:"holder"`
		Reason   string    `json:"reason,omitempty"`
		Slot     *int      `json:"slot,omitempty"`
		Limit    int       `json:"limit,omitempty"`
		Acquired time.Time `json:"acquired,omitzero"`
		Renewed  time.Time `json:"renewed,omitzero"`
		Expires  time.Time `json:"expires,omitzero"`
		Expired  bool      `json:"expired"`
	}
	pruned struct {
		Pruned int `json:"pruned"`
	}
)

// holdsOf returns the shares of a Lease, or else its one hold, if it has one.
func holdsOf(s leaselock.Status) []leaselock.Status {
	if len(s.Shares) > 0 || s.Holder == "" {
		return s.Shares
	}
	return []leaselock.Status{s}
}

func holdOf(s leaselock.Status) hold {
	h := hold{Holder: s.Holder, Reason: s.Reason, Limit: s.Limit, Acquired: s.Acquired, Renewed: s.Renewed, Expires: s.Expires, Expired: s.Expired}
	if s.Limit > 0 {
		h.Slot = &s.Slot
	}
	return h
}

func leaseOf(s leaselock.Status) lease {
	l := lease{Namespace: s.Key.Namespace, Name: s.Key.Name, Labels: s.Labels, Holds: []hold{}, Waiters: append([]string{}, s.Waiters...)}
	for _, held := range holdsOf(s) {
		l.Holds = append(l.Holds, holdOf(held))
	}
	return l
}

func (h hold) slot() string {
	if h.Slot == nil {
		return ""
	}
	return fmt.Sprintf("%d/%d", *h.Slot, h.Limit)
}

func (h hold) expiry() string {
	switch {
	case h.Expires.IsZero():
		return "never"
	case h.Expired:
		return "expired"
	case time.Until(h.Expires) <= 0:
		return "lapsed " + since(h.Expires) + " ago"
	}
	return "in " + duration.HumanDuration(time.Until(h.Expires))
}

func (h hold) rows() [][]string {
	rows := [][]string{{"Holder:", h.Holder}}
	for _, row := range [][]string{
		{"  Slot/limit:", h.slot()}, {"  Reason:", h.Reason}, {"  Acquired:", ago(h.Acquired)}, {"  Renewed:", ago(h.Renewed)}, {"  Expires:", h.expiry()},
	} {
		if row[1] != "" {
			rows = append(rows, row)
		}
	}
	return rows
}

func since(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return duration.HumanDuration(max(time.Since(t), 0))
}

func ago(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return since(t) + " ago, at " + t.UTC().Format(time.RFC3339)
}

// printable escapes all that could move a terminal's cursor, or change what it shows. Holders' names and
// reasons are other people's text.
func printable(text string) string {
	return escaped(text, func(r rune) string { return strings.Trim(strconv.QuoteRuneToASCII(r), "'") })
}

func escaped(text string, escape func(rune) string) string {
	var out strings.Builder
	for _, r := range text { // Broken UTF-8 becomes U+FFFD.
		if unicode.IsGraphic(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(escape(r))
		}
	}
	return out.String()
}

func printTable(to io.Writer, rows [][]string) error {
	table := tabwriter.NewWriter(to, 0, 0, 3, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = printable(cell)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

// printJSON also escapes the control characters that JSON allows.
func printJSON[T leaseList | lease | pruned](value T) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	_, err = fmt.Println(escaped(string(text), func(r rune) (escape string) {
		if r == '\n' {
			return "\n" // Within a string it has been escaped already.
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			escape += fmt.Sprintf(`\u%04x`, unit)
		}
		return escape
	}))
	return err
}
