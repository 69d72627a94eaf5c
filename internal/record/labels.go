package record

import (
	"strconv"
	"time"
)

// maxLabelExpiry is the end of the year 9999. Later values could overflow a time.Time.
const maxLabelExpiry = 253402300799

// LabelKeys names the two labels of a label lease.
type LabelKeys struct{ Holder, Expiry string }

// Read returns the holder and the expiry in labels. A missing or unreadable expiry is the zero time.
func (k LabelKeys) Read(labels map[string]string) (holder string, expires time.Time) {
	if unix, err := strconv.ParseInt(labels[k.Expiry], 10, 64); err == nil && unix > 0 {
		expires = time.Unix(min(unix, maxLabelExpiry), 0)
	}
	return labels[k.Holder], expires
}

// Set stores a lease in labels, with its expiry rounded up to whole seconds.
func (k LabelKeys) Set(labels map[string]string, holder string, expires time.Time) {
	labels[k.Holder] = holder
	labels[k.Expiry] = strconv.FormatInt(expires.Add(time.Second-1).Unix(), 10)
}

// ReplaceLabels sets all the labels of any object, provided that it still has this resourceVersion.
func ReplaceLabels(resourceVersion string, labels map[string]string) Patch {
	return Patch{test(pathRevision, resourceVersion), set(pathLabels, labels)}
}
