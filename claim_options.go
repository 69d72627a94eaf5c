package leaselock

import (
	"context"
	"maps"

	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock/internal/claim"
)

// WithLimit lets up to limit holders have a Claim on the key at once, from 1 to 64. Each has one share, as of
// [Client.NewSemaphore], however often it claims.
//
// It applies to Claim and Extend.
func WithLimit(limit int) Option {
	return option("WithLimit", atClaim|atExtend, func(s *settings) string {
		s.limit = limit
		return checkLimit(limit)
	})
}

// WithoutExpiry makes a Claim that lasts until it is unclaimed, force-released or taken over.
//
// It applies to Claim and Extend.
func WithoutExpiry() Option {
	return option("WithoutExpiry", atClaim|atExtend, func(s *settings) string {
		s.noExpiry = true
		return ""
	})
}

// WithData stores data with a Claim, in the same write that begins or renews it. It may take up to 1 KiB as
// JSON. The Claim keeps it until it is given other data, which may be empty, and it ends with the Claim.
// [Status.Data] shows it to anyone who can read the Lease, so it is no place for a secret.
//
// It applies to Claim and Extend.
func WithData(data map[string]string) Option {
	data = maps.Clone(data)
	return option("WithData", atClaim|atExtend, func(s *settings) string {
		var size int
		s.payload, size = s.payload.WithData(data)
		return checkData(data, size)
	})
}

// WithHolderObject ties a Claim to obj, such as a Node, so that it needs no finalizer. A Claim with this option
// takes over from one whose object is gone or has another UID. An object that is only terminating keeps its Claim.
//
// No Claim begins for an object that is gone, replaced or terminating. That error matches [ErrNotHeld], and
// satisfies apierrors.IsNotFound if the object is gone. A renewal reads no object.
//
// live must read from the API server, as a manager's GetAPIReader does, and needs the verb get on the holders'
// kinds. A read that fails is an error, and never proof that an object is gone.
//
// It applies to Claim and Extend.
func WithHolderObject(obj client.Object, scheme *runtime.Scheme, live client.Reader) Option {
	ref, problem := identify(obj, scheme)
	if isNil(live) {
		problem = "the Reader is nil: pass one, such as a manager's GetAPIReader()"
	}
	return option("WithHolderObject", atClaim|atExtend, func(s *settings) string {
		s.payload = s.payload.WithObject(ref)
		s.holderObject = &claim.HolderObject{Object: ref, Live: live}
		return problem
	})
}

// WithTakeoverIf lets [Client.Claim] take another's live Claim if gone reports that its holder no longer
// exists. Only the very Claim that gone was shown is ended. If others wait, the first of them gets
// the room. gone may be called more than once, and
// should not rest on a cache. It is never asked about a [Lock]'s hold. Among shares it is asked about one
// at a time, until there is room.
//
// It applies to Claim.
func WithTakeoverIf(gone func(ctx context.Context, held Status) (bool, error)) Option {
	return option("WithTakeoverIf", atClaim, func(s *settings) string {
		s.holderGone = gone
		if gone == nil {
			return "the function is nil: pass one, or leave the option out"
		}
		return ""
	})
}
