// Package testhook is the little that leaselocktest must share with the library, kept out of both their APIs.
package testhook

import "k8s.io/apimachinery/pkg/types"

// LastHold is the context key of the Hold that a context entered last.
type LastHold struct{}

// A Hold is what Token and Depth report on.
type Hold interface {
	Token() int64
	Depth() int
}

// A Tracker is a clientset that wants to know of the Locks held through it.
type Tracker interface {
	// Track is called for each grant, and released at its last Release. lose ends the hold as lost.
	Track(key types.NamespacedName, lose func()) (released func())
}
