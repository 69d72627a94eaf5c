// Package testhook is the little that leaselocktest must share with the library, kept out of both their APIs.
package testhook

import "k8s.io/apimachinery/pkg/types"

// LastHold is the context key of the Hold that a context entered last.
type LastHold struct{}

// A Hold is what Token and Depth report on.
type Hold interface {
	Token() (int64, bool)
	Depth() int
}

// A Tenure is a Lock's time on a Lease.
type Tenure interface {
	// Taken reports whether code is inside.
	Taken() bool
	// Break ends it as lost. Any hold's contexts have ended when it returns.
	Break()
}

// A Tracker is a clientset that wants to know of the Locks held through it.
type Tracker interface {
	// Track is called for each grant, and released at its release.
	Track(key types.NamespacedName, t Tenure) (released func())
}
