package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/record"
)

// These are what -o json and -o yaml print.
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
		Holder   string            `json:"holder"`
		Reason   string            `json:"reason,omitempty"`
		Data     map[string]string `json:"data,omitempty"`
		Object   *record.Object    `json:"object,omitempty"`
		Slot     *int              `json:"slot,omitempty"`
		Limit    int               `json:"limit,omitempty"`
		Acquired time.Time         `json:"acquired,omitzero"`
		Renewed  time.Time         `json:"renewed,omitzero"`
		Expires  time.Time         `json:"expires,omitzero"`
		Expired  bool              `json:"expired"`
	}
	pruned struct {
		Pruned int      `json:"pruned"`
		Names  []string `json:"names,omitempty"`
		DryRun bool     `json:"dryRun,omitempty"`
	}
	version struct {
		Version string `json:"version"`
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
	h := hold{
		Holder: s.Holder, Reason: s.Reason, Data: s.Data, Limit: s.Limit,
		Acquired: s.Acquired, Renewed: s.Renewed, Expires: s.Expires, Expired: s.Expired,
	}
	if object, ok := record.ObjectIn(s.Annotations, s.Slot, s.Limit, s.Acquired); ok {
		h.Object = &object
	}
	if s.Limit > 0 {
		h.Slot = &s.Slot
	}
	return h
}

func leaseOf(s leaselock.Status) lease {
	l := lease{
		Namespace: s.Key.Namespace, Name: s.Key.Name, Labels: s.Labels, Holds: []hold{},
		Waiters: append([]string{}, s.Waiters...),
	}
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
		{"  Slot/limit:", h.slot()}, {"  Reason:", h.Reason}, {"  Acquired:", ago(h.Acquired)},
		{"  Renewed:", ago(h.Renewed)}, {"  Expires:", h.expiry()},
	} {
		if row[1] != "" {
			rows = append(rows, row)
		}
	}
	if o := h.Object; o != nil {
		name := strings.TrimPrefix(o.Namespace+"/"+o.Name, "/")
		rows = append(rows, []string{"  Object:", fmt.Sprintf("%s %s (UID %s)", o.Kind, name, o.UID)})
	}
	for _, key := range slices.Sorted(maps.Keys(h.Data)) {
		rows = append(rows, []string{"  Data:", key + "=" + h.Data[key]})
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
