package leaselock

import (
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/record"
)

// Claim gives the Lease to a named holder, such as a Machine, across reconciles and restarts. It takes a
// free or expired Lease, or renews the holder's own; any number of Claims need one [Client.Unclaim].
// Nothing renews it in between, so call again within [Status.RenewAfter].
//
// The call must have [WithTTL] or [WithoutExpiry]. Renewal never shortens a Claim and keeps its acquire time,
// but a Claim that has lapsed starts anew.
//
// Claim does not wait. It fails with a [*HeldError] if a Lock or another holder has the Lease, and with
// [ErrOverdue], without renewing, once the Claim is older than [WithMaxHold]. With those errors the Status
// still describes the Lease. After any other error the Claim may have landed, and repeating it is safe.
func (c *Client) Claim(ctx context.Context, key types.NamespacedName, holder string, opts ...Option) (Status, error) {
	s, err := c.claim(ctx, atClaim, key, holder, opts)
	return s, failureOn("claim", s.Key, err)
}

// Extend is [Client.Claim] for a holder that must not start anew: unless holder has the Lease, and its Claim
// has not lapsed, it fails with [ErrNotHeld].
func (c *Client) Extend(ctx context.Context, key types.NamespacedName, holder string, opts ...Option) (Status, error) {
	s, err := c.claim(ctx, atExtend, key, holder, opts)
	return s, failureOn("extend", s.Key, err)
}

func (c *Client) claim(ctx context.Context, p place, key types.NamespacedName, holder string, opts []Option) (Status, error) {
	t, err := c.claimTarget(p, key, holder, opts)
	if err == nil {
		err = t.settleClaimTTL()
	}
	if err != nil {
		return unknownStatus(key), err
	}
	hold := record.Hold{Kind: record.Claim, Holder: holder, TTL: t.ttl, Meta: t.meta}
	took := false
	v, err := t.exchange(requestTimeout).run(ctx, t.recall(), func(v view) (*record.Write, error) {
		now := t.now()
		own := v.ClaimedBy(holder)
		switch {
		case own && t.untilLapsed(v, now) > 0:
			return t.renewClaim(v, hold, now)
		case p == atExtend && own && t.untilOverdue(v, now) <= 0:
			return nil, fmt.Errorf("%w by %q: its Claim has lapsed, and was %w", ErrNotHeld, holder, ErrOverdue)
		case p == atExtend:
			return nil, fmt.Errorf("%w by %q", ErrNotHeld, holder)
		case !own && t.untilExpired(v) > 0:
			if err := t.checkHolderGone(ctx, v); err != nil {
				return nil, err
			}
		}
		took = true
		return v.Take(hold, t.now().Stamp), nil
	})
	c.metrics.asked(ctx, record.Claim, took, err)
	return t.status(v), err
}

func (c *Client) claimTarget(p place, key types.NamespacedName, holder string, opts []Option) (*target, error) {
	if problem := checkText("the holder", holder, maxHolder); problem != "" {
		return nil, invalid(problem)
	}
	defaults := c.defaults
	defaults.ttl = 0 // A default would let a long Claim lapse unseen.
	return c.target(defaults, p, key, opts)
}

func (t *target) settleClaimTTL() error {
	if t.noExpiry == (t.ttl > 0) {
		return invalid("say how long the Claim lasts: pass one of WithTTL and WithoutExpiry in this call")
	}
	if t.noExpiry {
		t.ttl = record.MaxTTL
	}
	return t.checkRenewBelow()
}

// renewClaim decides about the holder's own live Claim.
func (t *target) renewClaim(v view, hold record.Hold, now record.Now) (*record.Write, error) {
	if t.untilOverdue(v, now) <= 0 {
		return nil, fmt.Errorf("%w: %q has had it for more than %v, and should unclaim it", ErrOverdue, hold.Holder, t.maxHold)
	}
	left := t.untilLapsed(v, now)
	longEnough := t.renewBelow > 0 && left > t.renewBelow && (!t.noExpiry || left == record.Forever)
	if longEnough && v.Complete(t.meta) {
		return nil, nil
	}
	if v.Spec.LeaseDurationSeconds != nil {
		hold.TTL = max(hold.TTL, left)
	}
	return v.Renew(hold, now.Stamp), nil
}

// checkHolderGone returns nil if WithTakeoverIf says that another's live hold may be replaced.
func (t *target) checkHolderGone(ctx context.Context, v view) error {
	if t.holderGone == nil || v.source == remembered || v.Kind() == record.Lock {
		return t.heldError(v)
	}
	gone, err := t.holderGone(ctx, t.status(v))
	switch {
	case err != nil:
		return fmt.Errorf("check whether %q is gone: %w", v.Holder(), err)
	case !gone:
		return t.heldError(v)
	}
	return nil
}

// Unclaim ends holder's Claim. It returns nil if the Lease is absent or free. If it is someone else's,
// Unclaim leaves it alone and returns a [*HeldError].
func (c *Client) Unclaim(ctx context.Context, key types.NamespacedName, holder string, opts ...Option) error {
	t, err := c.claimTarget(atUnclaim, key, holder, opts)
	if err != nil {
		return failureOn("unclaim", key, err)
	}
	x, start := t.exchange(requestTimeout), t.now().Stamp
	var tried view
	v, err := x.run(ctx, t.recall(), func(v view) (*record.Write, error) {
		switch {
		case v.Free():
			return nil, nil
		case x.unsure && !v.SameAcquisition(tried.Record) && (tried.source != remembered || !v.Acquired().Before(start)):
			return nil, nil // The reply was lost, and this hold began since. It is not ours to end.
		case !v.ClaimedBy(holder):
			return nil, t.heldError(v)
		}
		if !tried.Exists || !v.SameAcquisition(tried.Record) {
			tried = v
		}
		return v.Unclaim(t.now().Stamp), nil
	})
	if err == nil {
		err = x.tidy(ctx, v)
	}
	return failureOn("unclaim", t.key, err)
}

// ForceRelease ends the acquisition that seen shows, whoever holds it and however often it has been renewed
// since. If that acquisition has already ended, it returns nil and leaves any later one alone.
//
// The holder is not told: another can enter while it still works, until its next renewal fails.
func (c *Client) ForceRelease(ctx context.Context, seen Status, opts ...Option) error {
	if seen.seen == nil {
		return failureOn("force release", seen.Key, invalid("the Status shows no Lease: pass one that Inspect returned"))
	}
	judged := *seen.seen
	t, err := c.target(c.defaults, atForceRelease, judged.Key, opts)
	if err != nil {
		return failureOn("force release", judged.Key, err)
	}
	x := t.exchange(requestTimeout)
	v, err := x.run(ctx, view{Record: judged, source: remembered}, func(v view) (*record.Write, error) {
		if v.Free() || !v.SameAcquisition(judged) {
			return nil, nil
		}
		return v.Evict(t.now().Stamp), nil
	})
	if err == nil {
		err = x.tidy(ctx, v)
	}
	return failureOn("force release", t.key, err)
}
